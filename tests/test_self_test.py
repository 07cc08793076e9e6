"""How a GPU's cases are timed follows from its self-test, which is seldom run."""

import os
import time
from types import SimpleNamespace

import pytest

from kernelcup.model.failure import Cause, Failure, Rejection
from kernelcup.model.run import CaseResult, Verdict
from kernelcup.protocol.jobs import EntryResult, Finished
from kernelcup.protocol.replays import NO_ROOM
from kernelcup.runner.executor import Executor
from kernelcup.runner.judges import Caller
from kernelcup.runner.self_test import FAILURE_LIFETIME_S, FOLDER, SelfTest, forget_self_tests

NO_CUPTI = Finished(failure=Failure(Cause.MACHINE_FAILED, "CUPTI is missing."))


def timed(not_replayed=None):
    case = CaseResult(params={}, verdict=Verdict.ACCEPTED, not_replayed=not_replayed)
    return Finished(results=[EntryResult(benchmarks=[case])])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCUP_CACHE", str(tmp_path))
    return tmp_path


def method_after(finished, driver="580"):
    """Asks a new executor, as each command does. A self-test, if one is run, ends as `finished` says."""
    executor = Executor(SimpleNamespace(device=SimpleNamespace(is_gpu=True)))
    executor._self_test = lambda: SelfTest({"driver": driver})
    executor._carry_out = lambda *_: SimpleNamespace(finished=finished)
    return executor.timing_method(Caller(lambda progress: None, lambda: False))


def age(cache, seconds):
    (result,) = (cache / FOLDER).iterdir()
    os.utime(result, (time.time() - seconds,) * 2)


def test_a_success_stands_until_the_machine_changes_or_it_is_forgotten(cache):
    assert method_after(timed()) == ("replay", None)
    age(cache, 1000 * FAILURE_LIFETIME_S)
    assert method_after(NO_CUPTI) == ("replay", None)
    assert method_after(NO_CUPTI, driver="590")[0] == "clock"
    forget_self_tests()
    assert method_after(NO_CUPTI)[0] == "clock"


@pytest.mark.parametrize(("finished", "words"), [(NO_CUPTI, "CUPTI"), (timed("It was wrong."), "wrong")])
def test_a_failure_names_its_cause_and_is_tried_again_later(cache, finished, words):
    method, reason = method_after(finished)
    assert method == "clock" and words in reason
    assert method_after(timed()) == (method, reason)
    age(cache, FAILURE_LIFETIME_S + 1)
    assert method_after(timed()) == ("replay", None)


@pytest.mark.parametrize(
    "finished", [timed(f"The GPU has {NO_ROOM}."), Finished(failure=Failure(Cause.MACHINE_FAILED, NO_ROOM))]
)
def test_a_card_that_was_too_full_to_replay_is_tried_again_at_once(finished):
    assert method_after(finished)[0] == "clock"
    assert method_after(timed()) == ("replay", None)


def test_a_failure_that_says_nothing_of_replay_is_the_machines_and_is_not_kept():
    with pytest.raises(Rejection, match="It is full") as raised:
        method_after(Finished(failure=Failure(Cause.GPU_MEMORY, "It is full.")))
    assert raised.value.failure.cause is Cause.MACHINE_FAILED
    assert method_after(timed()) == ("replay", None)
