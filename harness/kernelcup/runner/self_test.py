"""A machine's proof that it can record a call and replay it. The result is kept in the cache."""

import contextlib
import shutil
import time
from collections.abc import Callable

from kernelcup.diagnosis.endings import failed_self_test
from kernelcup.model.entry import Entry, digest_of
from kernelcup.model.failure import Cause
from kernelcup.model.task import Case, Task
from kernelcup.protocol.jobs import Finished
from kernelcup.protocol.replays import NO_ROOM
from kernelcup.sandbox.folders import cache_folder

FOLDER = "self-tests"
# Whatever stood in the way may have been mended, or may have passed by itself.
FAILURE_LIFETIME_S = 600.0

_REFERENCE = """import torch
def generate_input(device):
    return torch.randn(1024, device=device)
def check_implementation(data, output):
    return torch.equal(output, data + data), "it is not the doubled input"
"""
_SOURCE = "def custom_kernel(data):\n    return data + data\n"
TASK = Task(name="self-test", version="", files={"reference.py": _REFERENCE}, tests=[], benchmarks=[{}])
ENTRY = Entry(name="self-test", files={"doubling.py": _SOURCE}, main="doubling.py")
CASE = Case("benchmark", 1, {})


class SelfTest:
    def __init__(self, machine: object) -> None:
        """`machine` is all that the result may depend on."""
        self._path = cache_folder() / FOLDER / digest_of(machine)

    def obstacle(self, replay_entry: Callable[[], Finished]) -> str | None:
        """Why the machine cannot replay, if it cannot. `replay_entry` times `ENTRY` on `TASK`."""
        with contextlib.suppress(OSError):
            known = self._path.read_text()
            if not known or time.time() - self._path.stat().st_mtime < FAILURE_LIFETIME_S:
                return known or None
        found = _obstacle_in(replay_entry())
        # A card that is full now may have room for the next run.
        if found and NO_ROOM in found:
            return found
        draft = self._path.with_suffix(f".{time.monotonic_ns()}")
        # If the result cannot be written, the test is simply run again.
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(found or "")
            draft.replace(self._path)
        return found

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def forget_self_tests() -> None:
    shutil.rmtree(cache_folder() / FOLDER, ignore_errors=True)


def _obstacle_in(finished: Finished) -> str | None:
    failure = finished.failure
    if failure and failure.cause not in (Cause.MACHINE_FAILED, Cause.JUDGE_FAILED):
        # A full card, say, shows nothing about replay, and would fail a call on the clock too.
        raise failed_self_test(failure)
    reason = failure.message if failure else finished.results[0].benchmarks[0].not_replayed
    return reason and f"This machine failed its test of recording and replaying. {reason}"
