"""Where a sweep's entries are judged."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, Protocol

from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause, Failure, Rejection
from kernelcup.model.options import Request
from kernelcup.model.run import Run
from kernelcup.results.scoring import unjudged_run
from kernelcup.runner.executor import Executor
from kernelcup.runner.judges import Caller
from kernelcup.runner.judging import judge_one
from kernelcup.runner.queue import DeviceQueue


class Timer(NamedTuple):
    """What a run is timed on, and how. With the task's version, this decides the run's board."""

    device: str
    method: str
    on_gpu: bool


class Pool(Protocol):
    @property
    def timers(self) -> set[Timer]: ...

    @property
    def device_count(self) -> int: ...

    @property
    def width(self) -> int:
        """How many entries it should hold at once, to keep its devices busy."""

    def submit(self, request: Request) -> Future[Run]: ...


class LocalPool:
    """This machine's devices: one entry at a time on each, while spare cores build the next ones."""

    def __init__(self, queues: Sequence[DeviceQueue]) -> None:
        self._queues = queues
        self.device_count = len(queues)
        self.width = sum(1 + queue.builders for queue in queues) + 1

    @property
    def timers(self) -> set[Timer]:
        try:
            asked = [queue.add(_timer, lambda progress: None) for queue in self._queues]
            return {timer.result() for timer in asked}
        except Rejection as rejection:
            raise InputError(f"This machine cannot judge. {rejection} Try `doctor`.") from None

    def submit(self, request: Request) -> Future[Run]:
        return min(self._queues, key=len).add(
            partial(_judge, request), lambda progress: None, request, is_of_many=True
        )


def _timer(executor: Executor, caller: Caller) -> Timer:
    return Timer(executor.device.name, executor.timing_method(caller)[0], executor.device.is_gpu)


def _judge(request: Request, executor: Executor, caller: Caller) -> Run:
    """A task without cases is wrong usage in a single run, but must not end a sweep of other tasks."""
    task, submission, choices, _ = request
    if any(task.cases(executor.device.is_gpu)):
        return judge_one(request, executor, caller)
    failure = Failure(Cause.UNSUPPORTED_TASK, "The task has no cases for this device.")
    return unjudged_run(submission, choices, failure, task.name, task.version)
