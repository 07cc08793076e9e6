"""Where entries are judged. This machine, a cluster and a server all take the same orders."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from kernelcup.model import VERSION
from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause, Failure, Rejection
from kernelcup.model.options import Choices, Limits, Options, Request
from kernelcup.model.run import Run
from kernelcup.model.submission import Submission
from kernelcup.model.task import Task
from kernelcup.results.compare import Comparison, compare_runs
from kernelcup.results.scoring import unjudged_run
from kernelcup.results.soundness import Soundness
from kernelcup.runner import judging
from kernelcup.runner.executor import Executor
from kernelcup.runner.gpus import Device
from kernelcup.runner.judges import Caller, OnProgress
from kernelcup.runner.queue import DeviceQueue

Result = TypeVar("Result")
Kind = Literal["run", "compare", "check"]
"""A run has one submission, a comparison the old and the new one, and a task's check none."""


class Order(Struct, frozen=True):
    kind: Kind
    task: Task
    submissions: list[Submission]
    choices: Choices
    limits: Limits
    is_of_many: bool = False
    """It is a run of a sweep, so more are about to follow."""
    release: str = VERSION
    """A task's files import from kernelcup, so a server must have its caller's release."""

    @classmethod
    def of(cls, kind: Kind, task: Task, submissions: list[Submission], options: Options) -> "Order":
        return cls(kind, task, submissions, options.choices, options.limits)

    @property
    def requests(self) -> list[Request]:
        return [Request(self.task, submission, self.choices, self.limits) for submission in self.submissions]

    def unjudged(self, cause: Cause, message: str) -> Run:
        """Ends a run that no device judged. A comparison or a check has no verdict to say that with."""
        if self.kind != "run":
            raise InputError(message)
        failure = Failure(cause, message)
        return unjudged_run(self.submissions[0], self.choices, failure, self.task.name, self.task.version)


class Timer(NamedTuple):
    """What a run is timed on, and how. With the task's version, this decides the run's board."""

    device: str
    method: str


class Capacity(NamedTuple):
    devices: list[str]
    """The names of the models that judge."""
    on_gpu: bool
    device_count: int
    width: int
    """How many unfinished runs keep all of them busy."""


class Pool(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    @property
    def timers(self) -> set[Timer]:
        """Waits until every device is ready to judge."""

    def submit(self, order: Order, on_progress: OnProgress) -> Future[Any]:
        """The future stays pending while the order is carried out, so that `cancel` stops that too."""

    def close(self) -> None:
        """Cancels what is unfinished."""


class LocalPool:
    """This machine's devices: one entry at a time on each, while spare cores build the next ones."""

    def __init__(self, devices: list[Device], secret_files: Sequence[Path], devices_in_all: int) -> None:
        self._devices, self._secret_files, self._devices_in_all = devices, secret_files, devices_in_all
        self._queues: dict[Device, DeviceQueue] = {}
        self._lock = threading.RLock()
        self._is_closed = False

    @property
    def capacity(self) -> Capacity:
        names = sorted({device.name for device in self._devices})
        width = sum(1 + self._queue(device).builders for device in self._devices) + 1
        return Capacity(names, self._devices[0].is_gpu, len(self._devices), width)

    @property
    def timers(self) -> set[Timer]:
        try:
            asked = [self._queue(device).add(_timer, lambda progress: None) for device in self._devices]
            return {timer.result() for timer in asked}
        except Rejection as rejection:
            raise InputError(f"This machine cannot judge. {rejection} Try `doctor`.") from None

    def submit(self, order: Order, on_progress: OnProgress) -> Future[Any]:
        """Gives the order to the least busy device. Another is started only when the others have work."""
        request = order.requests[0] if order.kind == "run" else None
        with self._lock:
            device = min(self._devices, key=lambda device: len(self._queues.get(device, ())))
            return self._queue(device).add(partial(_carry_out, order), on_progress, request, order.is_of_many)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for queue in self._queues.values():
            queue.close()

    def _queue(self, device: Device) -> DeviceQueue:
        with self._lock:
            if self._is_closed:
                raise CancelledError
            if device not in self._queues:
                self._queues[device] = DeviceQueue(device, self._secret_files, self._devices_in_all)
            return self._queues[device]


def settle(future: Future[Result], outcome: Callable[[], Result]) -> None:
    """Gives the future what `outcome` returns or raises. If the future was cancelled, that is not called."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(outcome())
        except BaseException as error:
            future.set_exception(error)


def _timer(executor: Executor, caller: Caller) -> Timer:
    return Timer(executor.device.name, executor.timing_method(caller)[0])


def _carry_out(order: Order, executor: Executor, caller: Caller) -> Run | Comparison | Soundness:
    if order.kind == "check":
        return judging.check_task(order.task, order.limits, executor, caller)
    if order.kind == "compare":
        return compare_runs(*judging.judge_in_turns(order.requests, executor, caller))
    # A task without cases is wrong usage in a single run, but must not end a sweep of other tasks.
    if order.is_of_many and not any(order.task.cases(executor.device.is_gpu)):
        return order.unjudged(Cause.UNSUPPORTED_TASK, "The task has no cases for this device.")
    return judging.judge_one(order.requests[0], executor, caller)
