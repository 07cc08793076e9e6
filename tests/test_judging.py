"""The main job, through the command line."""

import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support import BLEND, PLAIN, ROOT, RUNNER, VERDICTS, cli, cli_json, write

ON_CPU = ("--device", "cpu")


def test_an_accepted_entry_is_timed_stored_and_ranked():
    result = cli("--task", BLEND, "--sub", PLAIN, "--author", "Zoë", *ON_CPU, "--json", "run.json")

    run = json.loads(Path("run.json").read_text())
    assert {"format", "id", "task", "verdict", "message", "score_us", "environment"} <= run.keys()
    assert [case["verdict"] for case in run["tests"]] == ["accepted", "accepted"]
    (case,) = run["benchmarks"]
    assert case["params"] == {"rows": 32} and len(case["samples_us"]) >= 10
    assert case["interval_us"][0] <= case["time_us"] == pytest.approx(run["score_us"])
    assert case["end_to_end_us"] > 0 and run["speedup"] > 0
    assert "Zoë holds rank 1 of 1" in result.stdout and "No GPU was used" in result.stdout
    assert "\x1b" not in result.stdout + result.stderr
    (board,) = cli_json("leaderboard")["boards"]
    assert [(row["rank"], row["id"], row["author"]) for row in board["rows"]] == [(1, run["id"], "Zoë")]


def test_a_wrong_answer_names_the_command_that_repeats_it():
    write("off.py", PLAIN.read_text().replace("torch.tanh(x)", "torch.tanh(x.round(decimals=1))"))
    run = cli_json("--task", BLEND, "--sub", "off.py", *ON_CPU, expect=1)
    assert run["verdict"] == "wrong_answer" and run["score_us"] is None
    assert "In test 1 (rows=3)" in run["message"] and "times the tolerance" in run["message"]

    words = shlex.split(run["message"].partition("To repeat it: ")[2])
    repeated = json.loads(cli(*words[2:], expect=1).stdout)
    assert repeated["message"] == run["message"]
    assert [stored["verdict"] for stored in cli_json("history")["runs"]] == ["wrong_answer"] * 2


def test_the_directive_names_the_task_and_test_mode_stores_nothing():
    entry = VERDICTS / "accept/house_style.py"
    run = cli_json("--tasks", BLEND.parent, "--sub", entry, "--mode", "test", *ON_CPU)
    assert (run["task"], run["score_us"], run["benchmarks"]) == ("blend", None, [])
    assert "naïve stream" in run["output"]
    assert not Path("kernelcup.db").exists()


def test_a_profile_lists_what_a_call_ran_and_writes_a_trace():
    run = cli_json("--task", BLEND, "--sub", PLAIN, "--mode", "profile", "--trace", "trace.json", *ON_CPU)
    assert [(k["name"], k["count"]) for k in run["profile"]["kernels"]] == [
        ("aten::tanh", 1),
        ("aten::mul", 1),
    ]
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event["ph"] == "X"] == ["aten::tanh", "aten::mul"]
    assert run["output"] == ""


def test_a_terminal_gets_progress_and_none_of_an_entrys_escapes():
    ours, theirs = pty.openpty()
    words = ["--task", str(BLEND), "--sub", str(VERDICTS / "survive/prints_escapes.py"), *ON_CPU]
    process = subprocess.Popen(
        [*RUNNER, *words], stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError), open(ours, "rb", buffering=0) as screen:  # noqa: PTH123
        while True:
            shown += screen.read(4096)
    assert process.wait() == 1
    assert b"Starting" in shown and b"[/bold]" in shown and rb"\x1b[2J" in shown
    assert b"\x1b[2J" not in shown and b"\x1b]0;" not in shown


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--task", "trimull", "--sub", PLAIN], "Did you mean 'trimul'?"),
        (["--task", "trimul", "--sub", "absent.py"], "absent.py cannot be read"),
        (["--sub", PLAIN], "Give a task with --task"),
        (["--task", "trimul"], "Give an entry with --sub"),
        (["--task", "trimul", "--sub", PLAIN, "--device", "cuda:99"], "There is no device 'cuda:99'"),
        (["--task", "trimul", "--sub", PLAIN, "--set", "nomaks=true"], "Did you mean 'nomask'?"),
        (["--task", "trimul", "--sub", PLAIN, "--set", "nomask"], "takes KEY=VALUE"),
        (["--task", "trimul", "--sub", PLAIN, "--case", "99"], "There is no benchmark 99"),
        (["--task", "trimul", "--sub", PLAIN, "--timeout", "nan"], "not a number"),
        (["--task", "trimul", "--sub", PLAIN, "--json", "."], "it is a folder"),
        (["compare", "--task", "trimul", "--sub", PLAIN], "--sub twice"),
        (["leaderbord"], "Did you mean 'leaderboard'?"),
        (["--sub", PLAIN, "tasks"], "does not take --sub"),
    ],
)
def test_wrong_usage_is_named(words, complaint):
    result = cli(*words, expect=2)
    assert complaint in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("words", [["--help"], ["tasks"], ["leaderboard"], ["history"]])
def test_listings_do_not_import_torch(words):
    command = [sys.executable, "-X", "importtime", str(ROOT / "runner.py"), *words]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " click\n" in imported and " torch\n" not in imported


@pytest.mark.parametrize("options", [{"seed": 7}, {"overrides": {"rows": 5}}, {"variables": {"A": "1"}}])
def test_an_altered_run_is_timed_and_not_ranked(judge, options):
    run = judge(PLAIN, **options)
    assert run.score_us and not run.ranked
    assert run.benchmarks[0].params == options.get("overrides", {"rows": 32})


def test_no_input_comes_twice_and_a_seed_repeats_them_all(judge):
    source = PLAIN.read_text().replace("    return", "    print(x[0, 0].item())\n    return")
    first, replayed, other = (judge(source, seed=seed).output.split() for seed in (1, 1, 2))
    assert len(set(first)) == len(first) > 10
    assert first == replayed and not set(first) & set(other)


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("def custom_kernel(data)\n    return data\n", 'submission.py", line 1'),
        (f"```python\n{PLAIN.read_text()}```\n", "submission.py:1 looks like a Markdown fence"),
        (f"python\n{PLAIN.read_text()}", "submission.py:1 looks like a Markdown fence or a label"),
    ],
)
def test_code_that_does_not_load_is_a_compile_error_with_its_line(judge, source, hint):
    run = judge(source)
    assert run.verdict == "compile_error" and hint in run.message


def test_a_folder_of_python_files_is_one_entry(judge):
    write(
        "my entry/submission.py",
        "from maths import blend\n\ndef run(x, settings, out):\n    return blend(x, settings)\n",
    )
    write("my entry/maths.py", "def blend(x, settings):\n    return x.tanh() * settings['weight']\n")
    assert judge(Path("my entry")).verdict == "accepted"


def test_an_output_path_destroys_no_input():
    entry, backup = write("entry.py", PLAIN.read_text()), write("backup.jsonl", "kept")
    assert "is an input" in cli("--task", BLEND, "--sub", entry, "--json", entry, expect=2).stderr
    assert "is an input" in cli("sweep", "--task", BLEND, entry, "--json", entry, expect=2).stderr
    assert "no store typo.db" in cli("export", backup, "--store", "typo.db", expect=2).stderr
    assert (entry.read_text(), backup.read_text()) == (PLAIN.read_text(), "kept")
