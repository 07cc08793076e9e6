"""The processes of waiting entries start while another entry is tested, and never while one is timed."""

import contextlib
import threading
from pathlib import Path

import psutil
import pytest
import torch

from kernelcup import Judge, Options
from kernelcup.formats.kernelbench.problems import read_reference
from kernelcup.judge.clock import clocked_call
from kernelcup.judge.transfer import Transfer
from kernelcup.model.options import Limits
from kernelcup.model.submission import Reference
from kernelcup.protocol.worker_client import WorkerClient
from kernelcup.runner.crews import Crew, Lineup
from kernelcup.runner.judges import JudgeProcess
from kernelcup.tensors.memory import HostMemory
from reward_support import FALLBACK, PROBLEM
from support import BLEND, PLAIN, sleeper, wait_until

GOOD = PLAIN.read_text()
TEST = Options(mode="test")


@pytest.fixture(scope="module")
def eager():
    """A judge that gives head starts on the processor, as it does on a GPU."""
    with Judge(BLEND, device="cpu") as judge:
        assert judge.pool.timers
        (queue,) = judge.pool._queues.values()
        queue._executor.head_starts._waiting = queue._next_requests
        yield judge


@pytest.fixture
def events(monkeypatch):
    """Each crew's start and readiness, by its entry's last line."""
    log = []

    def noting(method, event, is_new):
        def noted(crew, *arguments, **named):
            was_new = is_new(crew)
            method(crew, *arguments, **named)
            if was_new:
                log.append((name_of(crew), event))

        monkeypatch.setattr(Crew, method.__name__, noted)

    noting(Crew.start, "starts", lambda crew: not crew.has_started)
    noting(Crew.await_start, "is ready", lambda crew: crew.has_started and not crew._is_ready)
    return log


def name_of(crew):
    (entry,) = crew.lineup.entries
    return entry.files[entry.main].rpartition("# ")[2] if entry != crew.lineup.task.baseline else "baseline"


def lined_up(judge, sources, **named):
    """Holds the device until all of them wait, so that the first one finds the others in line."""
    go = threading.Event()
    judge.submit("", TEST, on_progress=lambda progress: go.wait(120))
    futures = [judge.submit(source, **named) for source in sources]
    go.set()
    return futures


def workers():
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            found += [process] * (Path(f"/proc/{process.pid}/oom_score_adj").read_text() == "1000\n")
    return found


def test_waiting_entries_start_early_each_in_its_own_process_and_get_their_own_verdicts(eager, events):
    marked = "import torch\nassert not hasattr(torch, 'taken')\ntorch.taken = print({0})\n{1}# {0}"
    bodies = [GOOD, "import os; os.abort()\n", GOOD.replace("tanh", "sin"), GOOD, GOOD]
    futures = lined_up(eager, [marked.format(*pair) for pair in enumerate(bodies)], options=TEST)
    for number, future in enumerate(futures):
        future.add_done_callback(lambda _, number=number: events.append((str(number), "has ended")))
    runs = [future.result(120) for future in futures]
    assert [run.verdict for run in runs] == ["accepted", "compile_error", "wrong_answer", *["accepted"] * 2]
    assert [run.output.strip() for run in runs] == list("01234")
    for number in range(1, 5):
        assert events.count((str(number), "starts")) == 1
        assert events.index((str(number), "is ready")) < events.index((str(number - 1), "has ended"))


def test_nothing_is_starting_when_a_case_is_timed(eager, events, monkeypatch):
    send = JudgeProcess._send

    def noted(judge, order, *handles):
        events.append(("judge", type(order).__name__))
        send(judge, order, *handles)

    monkeypatch.setattr(JudgeProcess, "_send", noted)
    futures = lined_up(eager, [f"{GOOD}# {number}" for number in range(5)])
    assert all(future.result(120).score_us for future in futures)
    starting, is_timing = set(), False
    for who, event in events:
        starting = starting | {who} if event == "starts" else starting - {who}
        is_timing = event == "Quiet" or (is_timing and event != "Job")
        assert not (is_timing and starting)
    assert events.count(("judge", "Quiet")) >= 5


def test_a_baseline_starts_during_its_entry_and_once_for_all_wrong_replies(eager, events):
    wrong = FALLBACK.replace("+ 1", "+ 2")
    runs = [
        eager.run(f"{source}# entry", reference=f"{PROBLEM}is_new = True") for source in (wrong, FALLBACK)
    ]
    assert [(run.verdict, bool(run.speedup)) for run in runs] == [("wrong_answer", False), ("accepted", True)]
    assert [who for who, event in events if event == "starts"] == ["entry", "baseline", "entry"]


def test_a_spare_judge_starts_early_and_serves_only_one_new_task(eager, monkeypatch):
    send, orders = JudgeProcess._send, []

    def noted(judge, order, *handles):
        orders.append((type(order).__name__, judge))
        send(judge, order, *handles)

    monkeypatch.setattr(JudgeProcess, "_send", noted)
    marking = f"{PROBLEM}assert not hasattr(torch, 'taken')\ntorch.taken = "
    runs = [eager.run(FALLBACK, TEST, reference=f"{marking}{number}") for number in range(4)]
    assert [run.verdict for run in runs] == ["accepted"] * 4
    *_, earlier, last = opened = [judge for kind, judge in orders if kind == "Open"]
    assert len(set(opened)) == 4
    assert orders.index(("Job", earlier)) + 1 == orders.index(("Start", last))


def test_a_process_that_dies_while_it_waits_is_not_its_entrys_fault(eager, events):
    others, renamed = workers(), f"import ctypes\nctypes.CDLL(None).prctl(15, b'slow')\n{sleeper(1000)}"
    slow, waiting = lined_up(eager, [renamed, f"{GOOD}# waiting"], options=TEST)

    def by_slowness():
        return {process.name() == "slow": process for process in set(workers()) - set(others)}

    wait_until(lambda: ("waiting", "starts") in events and len(by_slowness()) == 2)
    (victim := by_slowness()[False]).kill()
    wait_until(lambda: not victim.is_running())
    slow.cancel()
    assert waiting.result(120).verdict == "accepted"
    assert events.count(("waiting", "starts")) == 2


def test_a_cancelled_entry_leaves_no_process(eager, events):
    others = workers()
    slow, waiting = lined_up(eager, [sleeper(1000), f"{GOOD}# waiting"], options=TEST)
    wait_until(lambda: ("waiting", "starts") in events)
    assert waiting.cancel() and slow.cancel()
    wait_until(lambda: set(workers()) <= set(others))


def test_a_warm_up_leaves_no_trace_in_a_model_that_keeps_state(eager):
    counting = PROBLEM.replace(
        "        return x * 2 + 1",
        "        self.calls = getattr(self, 'calls', 0) + 1\n        return x * self.calls",
    )
    run = eager.run("ModelNew = Model  # entry", reference=counting)
    assert run.verdict == "accepted" and run.speedup


def test_a_warmed_up_worker_still_echoes_so_that_its_job_can_calibrate(eager):
    (queue,), task = eager.pool._queues.values(), read_reference(Reference(PROBLEM))
    with contextlib.closing(Crew(queue.launcher, Lineup(task, [task.baseline], {}, Limits(), False))) as crew:
        crew.start(warm_up_seed=1)
        crew.await_start(check=lambda: None)
        worker = WorkerClient(crew.workers[0].process.connection, 60, 60, lambda building: None)
        sent = torch.arange(8, dtype=torch.uint8), 3
        _, echoed = clocked_call(Transfer(worker, HostMemory(), lambda: None), sent)
        assert echoed.tolist() == [0, 1, 2]


def test_a_callers_baseline_ends_before_another_task_is_judged(eager):
    others = workers()
    assert eager.run(FALLBACK.replace("+ 1", "+ 2"), reference=f"{PROBLEM}lingers = True").reward == 0
    (baseline,) = set(workers()) - set(others)
    seen = []
    eager.submit(GOOD, TEST, on_progress=lambda progress: seen.append(baseline.is_running())).result(120)
    assert seen and not any(seen)


def test_a_job_that_runs_out_of_memory_beside_waiting_ones_is_done_again_alone(eager, events):
    greedy = PROBLEM.replace("return x * 2 + 1", "raise MemoryError")
    futures = lined_up(eager, [f"{FALLBACK}# greedy", f"{FALLBACK}# next"], options=TEST, reference=greedy)
    assert [future.result(120).cause for future in futures] == ["case_too_large"] * 2
    assert [who for who, event in events if event == "starts"][1:5] == ["greedy", "next", "greedy", "next"]


def test_a_job_that_runs_out_of_memory_beside_idle_judges_is_done_again_without_them(eager, monkeypatch):
    for number in range(2):
        eager.run(FALLBACK, TEST, reference=f"{PROBLEM}idle = {number}")
    (queue,), ask, judges_alive = eager.pool._queues.values(), JudgeProcess.ask, []

    def noted(*arguments):
        try:
            return ask(*arguments)
        finally:
            judges_alive.append(len(queue._executor._judges))

    monkeypatch.setattr(JudgeProcess, "ask", noted)
    run = eager.run(FALLBACK, TEST, reference=PROBLEM.replace("return x * 2 + 1", "raise MemoryError()"))
    assert run.cause == "case_too_large" and [count > 1 for count in judges_alive] == [True, False]
