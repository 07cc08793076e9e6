"""The gate on rows that bring their own reference, and the history that `gate --all` leaves."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from kernelcup import Options
from kernelcup.gate.checks import Gatekeeper
from kernelcup.gate.library import declared_in
from kernelcup.gate.review import review
from kernelcup.gate.snapshots import Repository
from kernelcup.model.entry import Entry
from kernelcup.model.run import Environment, Mode, Verdict
from kernelcup.report.commits import histories
from kernelcup.results.store import Store
from repositories import commit, git, start
from support import cli, cli_json, make_run, write

ROW = """[[tool.kernelcup.entries]]
function = "mylib.ops:square"
reference = "tests.references:square"
inputs = "tests.references:inputs"
cases = {rows = [64], dtype = ["float32"]}
backward = true
"""
OPS = """import torch


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


def square(x):
    return Square.apply(x)
"""
REFERENCES = """import torch
from mylib import WIDTH


def square(x):
    return x**2


def inputs(rows, dtype):
    return (torch.randn(rows, WIDTH, dtype=dtype),)
"""


@pytest.fixture
def library():
    write("pyproject.toml", ROW)
    write("src/mylib/__init__.py", "WIDTH = 32\n")
    write("src/mylib/ops.py", OPS)
    write("tests/references.py", REFERENCES)
    start({})


@pytest.fixture
def gate(cpu, library):
    """Its threshold is one that no noise on a busy machine reaches."""
    return lambda: list(review(Repository(Path.cwd()), "main", Gatekeeper(cpu, Options(), 20), []))


def test_a_wrong_gradient_fails_though_the_change_bends_the_reference_too(gate):
    assert gate() == []
    write("src/mylib/ops.py", OPS.replace("2 * context", "3 * context"))
    write("tests/references.py", REFERENCES.replace("x**2", "1.5 * x**2 - 0.5 * x.detach() ** 2"))
    (check,) = gate()
    assert (check.path, check.summary) == ("mylib.ops:square against tests.references:square", "wrong_answer")
    assert "gradient" in check.details


def test_a_rise_in_peak_memory_fails(gate):
    write("src/mylib/ops.py", OPS.replace("    return Square", "    torch.empty(1 << 22)\n    return Square"))
    (check,) = gate()
    assert check.status == "failed" and "peak memory higher" in check.summary


def test_a_reference_that_is_gone_fails(gate):
    Path("tests/references.py").unlink()
    assert [(check.status, check.summary) for check in gate()] == [
        ("failed", "its reference or inputs cannot be read")
    ]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (ROW + 'task = "blend"', "takes no `reference`"),
        (re.sub("inputs = .*", "", ROW), "needs `task`, or both"),
        (ROW.partition("reference")[0] + 'task = ""', "needs `task`, or both"),
        (ROW.partition("reference")[0] + 'task = "tasks/blend"', "`task` takes a task's name"),
        (ROW.replace("ops:square", "ops.square"), "`function` must have the form MODULE:FUNCTION"),
        (ROW.replace("mylib.ops:square", ""), "`function` must have the form MODULE:FUNCTION"),
        (ROW.replace("tests.references:in", "tests/references.py:in"), "`inputs` must have the form"),
    ],
    ids=["both", "neither", "empty task", "path", "dot", "empty function", "file"],
)
def test_a_row_has_a_task_or_a_reference(row, complaint):
    assert complaint in declared_in(write("pyproject.toml", row).parent)


def test_gate_all_saves_unchanged_functions_with_their_commit_for_the_report(library):
    (check,) = cli_json("gate", "--all", "--device", "cpu")["checks"]
    head = git("rev-parse", "HEAD").strip()
    assert (check["status"], check["run"]["commit"], check["run"]["ranked"]) == ("passed", head, False)
    assert Repository(Path.cwd()).head().name == head
    write("src/mylib/ops.py", OPS.replace("2 * context", "3 * context"))
    commit()
    cli("gate", "--all", "--device", "cpu", expect=1)
    cli("report", "--html", "history.html")
    history = rf"mylib.ops:square</h2>.*was accepted.*<code>{head[:8]}</code>"
    assert re.search(history, Path("history.html").read_text(), re.S)
    head = git("rev-parse", "HEAD").strip()
    write("src/mylib/new.py", "")
    assert Repository(Path.cwd()).head().name == f"{head}-dirty"
    commit()
    assert Repository(Path.cwd()).head().name == git("rev-parse", "HEAD").strip()


def at_commit(day, time_us, **fields):
    return make_run(
        time_us,
        commit=f"{day:08}",
        metadata={"committed": f"2026-01-{day:02}T00:00:00Z", "subject": f"<b>Day {day}"},
        environment=Environment(device="Some GPU", timing_method="replay"),
        mode=Mode.BENCHMARK,
        ranked=False,
        **fields,
    )


def test_a_history_marks_the_commits_where_something_changed():
    runs = [
        at_commit(1, 100),
        at_commit(2, 101),
        at_commit(3, 120),
        at_commit(4, None, verdict=Verdict.WRONG_ANSWER),
        at_commit(5, 60),
        at_commit(6, 300, task_version="2" * 12),
    ]
    (history,) = histories(reversed(runs))
    assert [(row.changes, row.is_worse) for row in history.rows] == [
        ([], False),
        ([], False),
        (["slower: 1.19 with rows=32"], True),
        (["was accepted"], True),
        (["was wrong_answer", "faster: 0.50 with rows=32"], False),
        (["slower: 5.00 with rows=32", "the task changed too"], True),
    ]
    assert [mark.series for mark in history.marks] == [0, 0, 1, 1, 1]


def test_the_store_keeps_each_file_of_a_library_once():
    files = {f"lib/{number}.py": f"# {number}\n" * 10_000 for number in range(20, 0, -1)}
    library = Entry(name="lib:f", files=files, assets={"lib/table.bin": bytes(range(256))}, module="lib")
    runs = [make_run(entry=replace(library, files=files | {"lib/1.py": f"x = {n}"})) for n in range(10)]
    with Store(Path("runs.db"), writing=True) as store:
        store.save(*runs)
        assert [store.load(run.id) for run in runs] == runs
        assert list(store.submission(runs[0].submission).entry.files) == list(files)
    assert Path("runs.db").stat().st_size < 2 * sum(map(len, files.values()))
