"""A job's workers and replayers. They can start early, since no entry is loaded before its job."""

import contextlib
import selectors
from collections.abc import Callable
from typing import NamedTuple

from kernelcup.diagnosis.endings import worker_not_started
from kernelcup.model.entry import Entry
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.options import Limits
from kernelcup.model.task import Task
from kernelcup.protocol import calls, replays
from kernelcup.protocol.channel import Channel, ChannelClosed
from kernelcup.protocol.worker_client import WorkerClient
from kernelcup.runner.processes import Launcher, Process

WORKER_START_S = 60.0
WARM_UP_S = 10.0


class Lineup(NamedTuple):
    """All that decides a crew, so that one which was started early can be found again."""

    task: Task
    entries: list[Entry]
    variables: dict[str, str]
    limits: Limits
    is_replayed: bool


class Crew:
    """Its processes are forked at once, and touch the card only from `start` on."""

    def __init__(self, launcher: Launcher, lineup: Lineup) -> None:
        self.lineup, self.has_started, self._is_ready = lineup, False, False
        self._warms_up = False
        self._on_gpu = launcher.device.is_gpu
        task, entries, variables, limits, is_replayed = lineup
        with contextlib.ExitStack() as stack:
            hold = stack.enter_context
            self.workers = [hold(launcher.worker(task, entry, variables, limits)) for entry in entries]
            self.replayers = [hold(launcher.replayer(limits)) for _ in entries if is_replayed]
            self._stack = stack.pop_all()

    @property
    def processes(self) -> list[Process]:
        return [*(worker.process for worker in self.workers), *self.replayers]

    @property
    def is_whole(self) -> bool:
        """A process that waits for its job says nothing, so one whose socket can be read has ended."""
        with selectors.DefaultSelector() as selector:
            for process in self.processes:
                selector.register(process.connection, selectors.EVENT_READ)
            return not selector.select(0)

    @property
    def has_run_a_callers_code(self) -> bool:
        return self._warms_up and self.lineup.task.is_untrusted

    def start(self, warm_up_seed: int | None = None) -> None:
        """Has each process make its CUDA context, and does not wait for that.

        With a seed for its weights, the entry, which must be the task's baseline, is warmed up too.
        """
        if self.has_started:
            return
        self.has_started, self._warms_up = True, warm_up_seed is not None
        for worker, entry in zip(self.workers, self.lineup.entries, strict=True):
            _say(worker.process, calls.Start(self._on_gpu, records=self.lineup.is_replayed))
            if warm_up_seed is not None:
                _say(worker.process, calls.WarmUp(calls.Load(entry, self.lineup.task.files, warm_up_seed)))
        for replayer in self.replayers:
            _say(replayer, replays.Play())

    def await_start(self, check: Callable[[], None]) -> None:
        """Raises `Rejection` if a process could not start."""
        if self.has_started and not self._is_ready:
            for worker in self.workers:
                _await_worker(worker.process, self._warms_up, check)
            for replayer in self.replayers:
                _await_replayer(replayer, check)
            self._is_ready = True

    def dismiss(self) -> None:
        """For a crew that has had no job, and so has left its build folders as it found them."""
        for worker in self.workers:
            worker.folder.keep()
        self.close()

    def close(self) -> None:
        self._stack.close()


def _say(process: Process, message: calls.Message) -> None:
    # If the process has ended, the wait for its reply reports that.
    with contextlib.suppress(ChannelClosed):
        Channel(process.connection, object).send(message, timeout_s=WORKER_START_S)


def _await_worker(worker: Process, warms_up: bool, check: Callable[[], None]) -> None:
    client = WorkerClient(worker.connection, WORKER_START_S, WORKER_START_S, lambda building: check())
    try:
        reason = client.expect(calls.Started).cannot_record
    except Rejection as rejection:
        raise worker_not_started(worker.end().output.strip() or rejection.failure.message) from None
    if reason:
        raise Rejection(Cause.MACHINE_FAILED, f"No call can be recorded: {reason}.")
    if warms_up:
        client.suspend_deadlines(WARM_UP_S)
        client.expect(calls.Loaded)


def _await_replayer(replayer: Process, check: Callable[[], None]) -> None:
    reply = replays.await_reply(Channel(replayer.connection, replays.Reply), check)
    if isinstance(reply, replays.Refused):
        raise Rejection(
            Cause.MACHINE_FAILED, f"An empty kernel was tried. Its replay failed: {reply.reason}."
        )
