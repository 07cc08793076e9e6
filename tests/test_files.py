"""Files as people write them, and files that are meant to hurt."""

import json
import resource
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelcup import InputError, Mode
from kernelcup.formats.catalog import find_task
from kernelcup.formats.entries import read_entry
from kernelcup.formats.json_files import MAX_JSON_BYTES
from kernelcup.formats.submissions import read_sources
from kernelcup.formats.yaml_files import parse_value
from support import BLEND, PLAIN, RUNNER, cli, cli_json, make_run, write

CASES = "tests:\n  - {rows: 1}\n"
SOURCE = PLAIN.read_text()
LINES = [{"source": SOURCE, "name": name} for name in "ab"]


def task_with(task_yml):
    shutil.copytree(BLEND, "task", dirs_exist_ok=True)
    return write("task/task.yml", task_yml).parent


def chain(link, length, first="[1]"):
    """Anchors of which each holds aliases of the one before."""
    links = (f"  a{n + 1}: &a{n + 1} {link.replace('*', f'*a{n}')}\n" for n in range(length))
    return f"config:\n  a0: &a0 {first}\n{''.join(links)}"


HOSTILE = {
    "alias as key": (f"{CASES}{chain('[*,*,*,*,*,*,*,*,*]', 11)}  ? *a11\n  : 1\n", "a key must be a word"),
    "merges": (CASES + chain("{<<: [*,*,*,*,*,*,*,*,*]}", 11, "{a: 1}"), "expands to over"),
    "long text": (
        f"description: &a {'x' * 100_000}\ntests:\n  - rows: [{'*a,' * 40_000}]",
        "expands to over",
    ),
    "deep aliases": (chain("[*]", 400) + "tests:\n  - {rows: *a400}", "nested over 32"),
    "itself": ("tests: &a\n  - {rows: *a}", "nested over 32"),
    "list as key": (f"{CASES}? [1]\n: 1\n", "a key must be a word"),
    "huge number": (f"tests:\n  - rows: {'9' * 30}", "up to 64 bits"),
    "huge hexadecimal": (f"tests:\n  - rows: 0x{'f' * 100_000}", "up to 64 bits"),
    "endless number": (f"tests:\n  - rows: {'9' * 100_000}", "is no int"),
    "base 60": (f"tests:\n  - rows: 1{':1' * 100_000}", "ambiguous"),
    "minutes": (f"{CASES}test_timeout: 1:30", "task.yml:3: '1:30' is ambiguous"),
    "false tag": ("tests:\n  - rows: !!bool perhaps", "'perhaps' is no bool"),
    "long name": (f"{CASES}files:\n  - {{name: a.py, source: {'x' * 5000}}}", "there is no file"),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_hostile_task_file_is_refused_within_a_gigabyte(kind):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))

    task_yml, complaint = HOSTILE[kind]
    words = ["--task", task_with(task_yml), "--sub", PLAIN]
    result = subprocess.run([*RUNNER, *words], capture_output=True, text=True, preexec_fn=cap)
    assert result.returncode == 2 and complaint in result.stderr, result.stderr[-1000:]


@given(st.lists(st.sampled_from([*"[]{},:?-\n &*a1.e<", "!!int ", "!!set ", "!!float ", "0x", "0b", "_"])))
def test_any_value_of_set_is_read_or_stays_text(pieces):
    text = "".join(pieces)
    value = parse_value(text)
    assert not isinstance(value, str) or set(value) <= {*text, " "}


@pytest.mark.parametrize(
    ("spelling", "value"),
    [("010", 10), ("-007", -7), ("08", 8), ("0x10", 16), ("1_024", 1024), ('"2:4"', "2:4"), ("01.5", 1.5)],
)
def test_a_number_is_decimal(spelling, value):
    assert find_task(task_with(f"tests:\n  - rows: {spelling}\n")).tests == [{"rows": value}]
    assert parse_value(spelling) == value


def test_gpu_modes_other_keys_and_modest_aliases_leave_a_task_the_same():
    version = find_task(task_with("tests: [{rows: 1}]\nbenchmarks: [{rows: 1}]")).version
    other = "seed: 5\nlibraries: [cublas]\ntests: [&one {rows: 1}]\nbenchmarks: [{<<: *one}]"
    assert find_task(task_with(other)).version == version


def test_a_reference_with_a_very_long_sum_has_a_version():
    task = task_with(CASES)
    write(task / "extra.py", "total = 1" + " + 1" * 900)
    assert find_task(task).version != find_task(BLEND).version


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("comment", ["Shapes for decoding: hex tiles", "-*- coding: latin-1 -*-"])
def test_a_comment_never_chooses_the_encoding(comment, encoding):
    text = f"# {comment}\ndescription: 5 µs × 2 – €\n{CASES}"
    assert find_task(task_with(text.encode(encoding))).description == "5 µs × 2 – €"
    assert read_entry(write("entry.py", text.encode(encoding))).files == {"entry.py": text}
    line = json.dumps({"source": text}, ensure_ascii=False)
    (submission,) = read_sources([write("lines.jsonl", line.encode(encoding))])
    assert submission.entry.files == {"submission.py": text}


def test_windows_1252_is_read_with_a_mark_for_each_character_outside_ascii():
    text, read = "import torch\n# 5 µs\n", "import torch\n# 5 \ufffds\n"
    assert read_entry(write("entry.py", text.encode("cp1252"))).files == {"entry.py": read}
    line = json.dumps({"source": text}, ensure_ascii=False)
    (submission,) = read_sources([write("lines.jsonl", line.encode("cp1252"))])
    assert submission.entry.files == {"submission.py": read}


@pytest.mark.parametrize(("spelling", "value"), [("no", False), ("On", True), ('"no"', "no"), ("n", "n")])
def test_yaml_1_1s_booleans_still_are_booleans(spelling, value):
    assert find_task(task_with(f"tests:\n  - rows: {spelling}\n")).tests == [{"rows": value}]


@pytest.mark.parametrize("comment", ["# For decoding: one token", "#!/bin/python\n# coding=latin-1"])
def test_python_reads_an_entry_as_we_did(judge, comment):
    run = judge(f"{comment}\nassert len('µ') == 1\n{SOURCE}", mode=Mode.TEST)
    assert run.verdict == "accepted", run.message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_file_is_read_without_a_word(encoding, caplog):
    assert read_entry(write("empty.py", "".encode(encoding))).files == {"empty.py": ""}
    assert not caplog.records


def test_a_directive_counts_anywhere():
    source = f'"""Mine."""\n{SOURCE}\n#!POPCORN leaderboard blend\n#!POPCORN gpus A100 H100\n#!POPCORN gpu\n'
    entry = read_entry(write("entry.py", source))
    assert (entry.task_hint, entry.gpu_hints) == ("blend", ("A100", "H100"))


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"kernel.py": f"import helper\n{SOURCE}", "helper.py": ""}, 1),
        ({"kernel.py": f"from . import helper\n{SOURCE}", "helper.py": "", "try_it.py": ""}, 1),
        ({"kernel.py": f"from ops.fast import f\n{SOURCE}", "ops/fast.py": ""}, 1),
        ({"kernel.py": f"load(sources=['rows.cu'])\n{SOURCE}", "rows.cu": ""}, 1),
        ({"binding.cpp": "PYBIND11_MODULE(name, m) {}", "rows.cu": ""}, 1),
        ({"good.py": SOURCE, "x.py": "not an entry"}, 2),
        ({"triton.py": f"import torch\n{SOURCE}", "torch.py": SOURCE}, 2),
    ],
)
def test_files_that_need_each_other_are_one_entry_of_a_sweep(files, count):
    for name, text in files.items():
        write(f"entries/mine/{name}", text)
    entries = [submission.entry for submission in read_sources([Path("entries")])]
    assert len(entries) == count
    assert count > 1 or entries == [read_entry(Path("entries/mine"))]


def test_a_sweep_leaves_out_results_that_lie_among_its_entries():
    write("entries/a.py", SOURCE)
    write("entries/runs.jsonl", msgspec.json.encode(make_run()))
    words = ["sweep", "--task", BLEND, "entries", "--mode", "test", "--device", "cpu"]
    cli(*words, "--json", "entries/results.json")
    assert [run["name"] for run in cli_json(*words)["results"]] == ["a.py"]
    assert list(read_entry(Path("entries")).files) == ["a.py"]


@pytest.mark.parametrize(
    "bad", ["x" * (2 * MAX_JSON_BYTES + 5), '{"source": "x = [', "[INFO] done"], ids=["long", "cut", "log"]
)
def test_a_bad_line_fails_alone(bad):
    path = write("lines.jsonl", "\n".join([bad, *map(json.dumps, LINES)]))
    first, *rest = read_sources([path])
    assert "lines.jsonl:1" in first.unreadable
    assert [(submission.entry.name, submission.unreadable) for submission in rest] == [
        ("a", None),
        ("b", None),
    ]


@pytest.mark.parametrize("name", ["lines.jsonl", "lines.json"])
@pytest.mark.parametrize(
    "text",
    [json.dumps(LINES), json.dumps(LINES, indent=2), json.dumps(LINES).replace("}, ", "},\n")],
    ids=["compact", "indented", "rows"],
)
def test_an_array_stands_for_json_lines(text, name):
    assert [submission.entry.name for submission in read_sources([write(name, text)])] == ["a", "b"]


def test_an_array_past_the_limit_is_one_failure():
    path = write("lines.json", json.dumps([{"source": "#" * (1 << 20)}] * 20, indent=1))
    (submission,) = read_sources([path])
    assert "Use JSON Lines" in submission.unreadable


def test_import_takes_an_array_and_names_half_a_character():
    run = msgspec.to_builtins(make_run())
    assert "Imported 1 run" in cli("import", write("runs.json", json.dumps([run], indent=1))).stdout
    halved = write("halved.jsonl", json.dumps(run | {"output": "\ud800"}))
    assert "halved.jsonl:1 holds a lone surrogate" in cli("import", halved, expect=2).stderr


def test_a_solution_with_too_many_sources_is_refused():
    sources = [{"path": f"{number}.py", "content": ""} for number in range(201)]
    spec = {"language": "python", "entry_point": "0.py::run"}
    path = write("many.json", json.dumps({"name": "n", "definition": "d", "spec": spec, "sources": sources}))
    with pytest.raises(InputError, match=r"length <= 200 .*sources"):
        read_entry(path)


def test_a_new_task_says_when_it_hides_a_bundled_one():
    assert "hides the bundled task" in cli("new", "TriMul").stdout
    assert "hides" not in cli("new", "gated").stdout
