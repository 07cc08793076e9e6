"""Slips in what people type: in task files, in output flags, and in which files they hand over."""

import json
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from kernelcup import InputError
from kernelcup.formats.catalog import find_task
from repositories import start
from support import BLEND, PLAIN, cli, write

TASK_YML = (BLEND / "task.yml").read_text()
DEFINITION = {
    "name": "same",
    "axes": {"n": {"type": "var"}},
    "inputs": {"x": {"shape": ["n"], "dtype": "float32"}},
    "outputs": {"y": {"shape": ["n"], "dtype": "float32"}},
    "reference": "def run(x):\n    return x\n",
}


def task_with(task_yml):
    shutil.copytree(BLEND, "task", dirs_exist_ok=True)
    return write("task/task.yml", task_yml).parent


def definition_with(workloads):
    lines = ({"definition": "same", "workload": {"axes": {"n": n + 1}}} for n in range(workloads))
    write("data/loads.jsonl", "\n".join(map(json.dumps, lines)))
    return write("data/same.json", json.dumps(DEFINITION))


def test_a_list_of_cases_has_a_limit_in_every_format():
    task = find_task(task_with("tests:\n" + "- {rows: 1}\n" * 1000))
    assert len(task.tests) == len(find_task(definition_with(1000)).tests) == 1000
    with pytest.raises(InputError, match=r"task.yml:1002: the list is over the limit of 1,000 cases"):
        find_task(task_with("tests:\n" + "- {rows: 1}\n" * 20_000))
    with pytest.raises(InputError, match="1,001 cases, and the limit is 1,000"):
        find_task(definition_with(1001))
    with pytest.raises(InputError, match="the limit is 1,000"):
        replace(task, tests=task.tests * 2)


@pytest.mark.parametrize(
    "case",
    ["rows: 1,024", "{rows: 1,024}", "{rows: 1,500}", "rows: [1,024]", "rows: 1\u00a0024", "rows: 0,5"],
)
def test_a_number_with_a_separator_is_named(case):
    with pytest.raises(InputError, match=r"task.yml:2: '[01][, ]\d+' is ambiguous"):
        find_task(task_with(f"tests:\n  - {case}\n"))


@pytest.mark.parametrize(("typed", "value"), [('"1,024"', "1,024"), ("[1,512]", [1, 512]), ("2,3", "2,3")])
def test_text_and_lists_may_hold_commas(typed, value):
    assert find_task(task_with(f"tests:\n  - rows: {typed}\n")).tests == [{"rows": value}]


def test_text_in_place_of_a_number_is_named(judge):
    task = task_with("tests:\n  - rows: 4k\n")
    write(
        task / "reference.py", (BLEND / "reference.py").read_text().replace("(rows, seed", "(rows: int, seed")
    )
    with pytest.raises(InputError, match=r"task.yml:2: .* a number for `rows`, and '4k'"):
        find_task(task)
    with pytest.raises(InputError, match="'rows' is a number in every case, and '1,024'"):
        judge(PLAIN, overrides={"rows": "1,024"})


@pytest.mark.parametrize(
    "task_yml",
    [
        TASK_YML.replace(": ", ":\u00a0").replace("  -", "\u00a0\u00a0-"),
        TASK_YML.replace("tests", "tests\u200b"),
        "description:\ntest_timeout:\n" + TASK_YML.partition("\n")[2],
    ],
    ids=["no-break spaces", "a space of no width", "empty values"],
)
def test_a_pasted_or_unfinished_file_is_the_same_task(task_yml):
    assert find_task(task_with(task_yml)).version == find_task(BLEND).version


@pytest.mark.parametrize(
    ("words", "target"),
    [
        ("--task task --sub mine --json", "task/task.yml"),
        ("--task task --sub mine --mode profile --trace", "mine/helper.py"),
        ("compare --task task mine mine --json", "task/reference.py"),
        ("check-task data/same.json --json", "data/loads.jsonl"),
        ("tasks data --json", "data/same.json"),
        ("sweep --task task . --json", "mine/submission.py"),
        ("gate --base main --summary", "submissions/blend/entry.py"),
    ],
)
def test_no_output_replaces_an_input(words, target):
    start({"entry.py": "pass"})
    task_with(TASK_YML)
    definition_with(1)
    write("mine/helper.py", PLAIN.read_text())
    write("mine/submission.py", "from helper import custom_kernel\n")
    before = Path(target).read_bytes()
    assert f"{target} is an input" in cli(*words.split(), target, expect=2).stderr
    assert Path(target).read_bytes() == before


def test_an_earlier_output_among_the_tasks_is_replaced():
    definition_with(1)
    write("data/list.json", '{"tasks": []}')
    cli("tasks", "data", "--json", "data/list.json")
    assert json.loads(Path("data/list.json").read_text())["tasks"][0]["name"] == "same"


@pytest.mark.parametrize(
    ("line", "is_hinted"),
    [
        ("import helper", True),
        ("from . import helper", True),
        ("open(__file__.replace('entry.py', 'rows.cu'))", True),
        ("from torch import helper", False),
    ],
)
def test_an_entry_that_needs_a_file_beside_it_is_told_how_to_bring_it(judge, line, is_hinted):
    run = judge(write("entry.py", f"{line}\n{PLAIN.read_text()}"), mode="test")
    assert (run.cause, "give --sub the folder" in run.message) == ("import_failed", is_hinted)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("// mine\n{}", "no comments"),
        ('{"a": 1,\n}', "comma"),
        ('{"a":\u00a01}', "no-break"),
    ],
)
def test_a_slip_in_json_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        find_task(write("definition.json", text))
