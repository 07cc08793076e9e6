"""One judge, for many tasks and many threads."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import msgspec
import psutil
import pytest

from kernelcup import InputError, Judge, Mode, Options, Run, Verdict
from support import BLEND, PLAIN, sleeper, wait_until, write

GOOD = PLAIN.read_text()
TEST = Options(mode="test")
ADDING = """import torch
from utils import make_match_reference

# A judge that two tasks shared would show here.
assert not hasattr(torch, "taken")
torch.taken = True

def generate_input(size, seed):
    return torch.randn(size)

def ref_kernel(data):
    return data + {}

check_implementation = make_match_reference(ref_kernel)
"""


def test_eight_threads_send_400_entries_of_20_tasks_and_each_gets_its_own_verdict():
    for number in range(20):
        write(f"suite/add{number}/reference.py", ADDING.format(number))
        write(f"suite/add{number}/task.yml", "tests: [{size: 4}]\nbenchmarks: [{size: 4}]\n")

    def send(serial):
        task, error = serial // 4 % 20, serial % 3
        source = f"print({serial})\ndef custom_kernel(data): return data + {task + error}\n"
        run = judge.run(source, TEST, task=f"add{task}")
        return run.task, run.verdict, run.output

    with Judge(device="cpu", tasks=["suite"]) as judge, ThreadPoolExecutor(8) as threads:
        results = list(threads.map(send, range(400)))
    assert results == [
        (f"add{serial // 4 % 20}", "wrong_answer" if serial % 3 else "accepted", f"{serial}\n")
        for serial in range(400)
    ]


def test_the_api_takes_strings_paths_and_lines_and_answers_in_order(judge_on):
    judge, inner = judge_on("cpu"), []
    outer = []
    for run in judge.sweep([sleeper(0.01), "not python", PLAIN, {"source": GOOD, "n": 1}], TEST, task=BLEND):
        outer.append(run)
        inner.append(judge.run("def custom_kernel(data): return data[0]", TEST, task=BLEND).verdict)
    assert [run.verdict for run in outer] == ["accepted", "compile_error", "accepted", "accepted"]
    assert inner == ["wrong_answer"] * 4 and outer[3].metadata == {"n": 1}
    assert isinstance(outer[0], Run) and outer[0].verdict is Verdict.ACCEPTED
    assert not list(Path().iterdir())


def test_sweeps_that_alter_a_task_differently_do_not_share_verdicts(tmp_path):
    only_32_rows = GOOD.replace("tanh(x)", "tanh(x[:32])")
    sources = [*(f"{GOOD}# {number}" for number in range(3)), only_32_rows]
    with Judge(BLEND, device="cpu", store=tmp_path / "runs.db") as judge:
        large = judge.sweep(sources, Options(mode="test", overrides={"rows": 64}))
        next(large)
        (small,) = judge.sweep(only_32_rows, Options(mode="test", overrides={"rows": 8}))
        assert (small.verdict, list(large)[-1].verdict) == ("accepted", "wrong_answer")

        unfinished = judge.sweep(sources * 2, TEST)
        next(unfinished)
    with pytest.raises(CancelledError):
        list(unfinished)


def test_an_odd_line_keeps_its_own_keys_and_ends_no_sweep(judge_on):
    shutil.copytree(BLEND, "large")
    write("large/task.yml", (BLEND / "task.yml").read_text() + "cpu_tests: []\ncpu_benchmarks: []\n")
    lines = [
        {"source": GOOD, "task": 17, "spec": "Be quick.", "from": Path("a")},
        {"source": GOOD, "task": ""},
        {"source": 5, "id": 1},
        {"source": GOOD, "task": "Write a kernel. " * 100},
        {"source": GOOD, "task": "large"},
    ]
    assert [(run.cause, run.metadata) for run in judge_on("cpu").sweep(lines, TEST, task=BLEND)] == [
        (None, {"task": 17, "spec": "Be quick.", "from": "a"}),
        (None, {}),
        ("unreadable", {"id": 1}),
        ("unknown_task", {}),
        ("unsupported_task", {}),
    ]


def test_a_task_is_found_as_the_command_line_finds_it(judge_on, monkeypatch):
    with pytest.raises(InputError, match="Give a task"):
        judge_on("cpu").run(GOOD)
    monkeypatch.setenv("KERNELCUP_TASKS", str(BLEND.parent))
    Judge("blend").close()
    assert judge_on("cpu").run(f"#!POPCORN leaderboard blend\n{GOOD}", TEST).task == "blend"


def test_cancelling_stops_an_entry_that_has_begun(judge_on):
    judge, testing = judge_on("cpu"), threading.Event()
    endless = judge.submit(
        sleeper(1000), task=BLEND, on_progress=lambda at: at.stage == "testing" and testing.set()
    )
    behind = judge.submit(GOOD, TEST, task=BLEND)
    assert testing.wait(120) and not behind.done()
    assert endless.cancel() and behind.result(120).verdict == "accepted"


def test_a_run_is_saved_though_its_program_ends_without_waiting_for_it():
    judge = f"Judge({str(BLEND)!r}, device='cpu', store='runs.db')"
    subprocess.run(
        [sys.executable, "-c", f"from kernelcup import Judge; {judge}.submit({GOOD!r})"], check=True
    )
    with contextlib.closing(sqlite3.connect("runs.db")) as store:
        assert store.execute("SELECT verdict FROM runs").fetchall() == [("accepted",)]


def test_a_lost_fork_server_costs_one_run_and_a_closed_judge_can_be_used_again():
    others = set(psutil.Process().children())
    with Judge(BLEND, device="cpu") as judge:
        assert judge.check_task().is_sound
        (server,) = set(psutil.Process().children()) - others
        server.kill()
        wait_until(lambda: server.status() == psutil.STATUS_ZOMBIE)
        assert judge.check_task("rmsnorm_h2048").failure.cause == "judge_failed"
        assert judge.run(GOOD, TEST).verdict == "accepted"
        waiting = [judge.submit(sleeper(1000)) for _ in range(2)]
    assert all(future.cancelled() for future in waiting)
    with judge:
        assert judge.run(GOOD, TEST).verdict == "accepted"


@pytest.mark.parametrize("mishap", ["deleted", "full"])
def test_a_build_cache_that_fails_is_not_the_entrys_fault(judge_on, monkeypatch, tmp_path, mishap):
    monkeypatch.setenv("KERNELCUP_CACHE", str(tmp_path / "cache"))

    def spoil(progress):
        if mishap == "deleted":
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        else:
            usage = shutil.disk_usage("/")._replace(free=0)
            monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)

    run = judge_on("cpu").submit("raise OSError", task=BLEND, on_progress=spoil).result()
    assert (run.verdict, run.cause) == ("judge_error", "machine_failed") and mishap in run.message


def test_a_failure_is_data(judge):
    source = GOOD.replace("    return ", "    x[1, 2] = float('nan')\n    x[2, 3] += 100\n    return ")
    run = judge(source, mode="test", seed=1)
    assert (run.cause, run.mismatch.elements, run.mismatch.not_finite) == ("wrong_values", 384, 1)
    assert [(worst.index, type(worst.got)) for worst in run.mismatch.worst] == [
        ((1, 2), str),
        ((2, 3), float),
    ]
    assert msgspec.convert(json.loads(msgspec.json.encode(run)), Run) == run
    assert run.environment.versions["kernelcup"]

    run = judge("import torch\n\ndef custom_kernel(data):\n    return {}['key']\n", mode="test")
    assert (run.cause, run.headline, run.location.line) == ("exception", "KeyError: 'key'", 4)


def test_the_other_entry_of_a_failed_comparison_gets_what_it_earns(judge_on):
    comparison = judge_on("cpu").compare("def custom_kernel(data): return data[0]", PLAIN, task=BLEND)
    assert (comparison.old.verdict, comparison.new.verdict) == ("wrong_answer", "accepted")
    assert comparison.ratio is None and comparison.new.score_us


def test_options_take_a_mode_as_text_and_refuse_what_cannot_be_sent():
    assert Options(mode="test").mode is Mode.TEST
    for wrong in [{"mode": "tset"}, {"variables": {"A": 1}}, {"overrides": {"rows": 10**30}}]:
        with pytest.raises(InputError):
            Options(**wrong)
