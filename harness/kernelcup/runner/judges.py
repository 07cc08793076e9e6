"""A judge process for each task, so that no task's code can touch another's. The latest few stay warm."""

import contextlib
import math
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import BinaryIO, Literal, NamedTuple

from kernelcup.diagnosis.endings import lost_judge
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.options import Limits
from kernelcup.model.run import Verdict
from kernelcup.model.task import Task
from kernelcup.protocol import jobs
from kernelcup.protocol.channel import BadMessage, Channel, ChannelClosed
from kernelcup.runner.processes import LAST_WORDS_S, Child, Launcher

OPENING_S = 120.0
CHECK_S = 0.2
# On a GPU each holds a context, of over half a gigabyte.
WARM_JUDGES = 4
# A caller's task gets no longer than its entry does, unless that is too short to make a CUDA context in.
LEAST_UNTRUSTED_PATIENCE_S = 10.0
UNTRUSTED_MESSAGE_BYTES = 16 << 20

OnProgress = Callable[[jobs.Progress], None]
OnLull = Callable[[bool], None]
"""Hears that a lull begins or ends. In the second case it returns only once the card is quiet."""


class Caller(NamedTuple):
    """The line back to whoever waits for a job."""

    on_progress: OnProgress
    has_left: Callable[[], bool]
    on_lull: OnLull = lambda begins: None
    dump_files: Sequence[BinaryIO] = ()
    """If they are given, the judge writes a call that fails to them."""

    def tell(self, progress: jobs.Progress) -> None:
        self.check()
        self.on_progress(progress)

    def check(self) -> None:
        """Whatever takes long calls this now and then, and so ends soon after it is no longer wanted."""
        if self.has_left():
            raise CancelledError


class JudgeProcess:
    def __init__(self, child: Child, task: Task, limits: Limits, on_gpu: bool) -> None:
        self.task, self.limits = task, limits
        self.is_usable, self.is_spare = True, False
        self._child = child
        limit_bytes = UNTRUSTED_MESSAGE_BYTES if task.is_untrusted else None
        self._channel: Channel[jobs.Answer] = Channel(child.connection, jobs.Answer, limit_bytes)
        self._deadline = math.inf
        self._on_gpu = on_gpu
        self._state: Literal["forked", "starting", "started", "open"] = "forked"

    @property
    def has_run_a_callers_code(self) -> bool:
        return self.task.is_untrusted and self._state == "open"

    def serves(self, task: Task, limits: Limits) -> bool:
        """A spare one has seen no task, and serves any that is confined as its own would be."""
        is_alike = self.task.data_folders == task.data_folders and self.task.is_untrusted == task.is_untrusted
        is_confined_alike = is_alike and (self.limits == limits or not task.is_untrusted)
        return is_confined_alike and (self.is_spare or self.task == task)

    def start(self) -> None:
        """Has it make its CUDA context, and does not wait for that."""
        if self._state == "forked":
            self._state = "starting"
            self._send(jobs.Start(self._on_gpu))

    def await_start(self, caller: Caller) -> None:
        if self._state == "starting":
            self.is_usable = False
            self._answer(OPENING_S, caller)
            self._state, self.is_usable = "started", True

    def ask(
        self, request: jobs.Request, patience_s: float, caller: Caller, sockets: Sequence[socket.socket] = ()
    ) -> jobs.Answer:
        """The judge takes over the sockets, and shares the caller's files."""
        self.start()
        self.await_start(caller)
        self.is_usable, opening_s = False, max(OPENING_S, patience_s)
        if self.task.is_untrusted:
            patience_s = opening_s = max(self.limits.timeout_s or patience_s, LEAST_UNTRUSTED_PATIENCE_S)
            # Its code could send signs of life for ever. This leaves room for two entries and for the task.
            self._deadline = time.monotonic() + 3 * (patience_s + self.limits.build_timeout_s)
        if self._state == "started":
            self._state = "open"
            self._send(jobs.Open(self.task))
            self._answer(opening_s, caller)
        handles: list[socket.socket | BinaryIO] = [*sockets, *caller.dump_files]
        self._send(request, [handle.fileno() for handle in handles])
        for connection in sockets:
            connection.close()
        answer = self._answer(patience_s, caller)
        finished = answer if isinstance(answer, jobs.Finished) else jobs.Finished()
        verdict = finished.failure and finished.failure.verdict
        # The task's fault may have been one on the GPU, after which the judge's context is useless.
        self.is_usable = not finished.unfit_probe and verdict not in (Verdict.TASK_ERROR, Verdict.JUDGE_ERROR)
        return answer

    def close(self) -> None:
        self._child.end()

    def _send(self, request: jobs.Request, descriptors: Sequence[int] = ()) -> None:
        # If the process has ended, the wait for its reply reports that.
        with contextlib.suppress(ChannelClosed):
            self._channel.send(request, descriptors)

    def _answer(self, patience_s: float, caller: Caller) -> jobs.Answer:
        try:
            while isinstance(answer := self._receive(patience_s, caller), jobs.Interim):
                if isinstance(answer, jobs.Progress):
                    caller.tell(answer)
                else:
                    caller.on_lull(isinstance(answer, jobs.BeginLull))
                if isinstance(answer, jobs.EndLull):
                    self._send(jobs.Quiet())
        except (ChannelClosed, BadMessage):
            raise lost_judge(self._child.end(LAST_WORDS_S)) from None
        if isinstance(answer, jobs.Stopped):
            raise Rejection(answer.cause, answer.message)
        return answer

    def _receive(self, patience_s: float, caller: Caller) -> jobs.Answer:
        deadline = time.monotonic() + patience_s
        while time.monotonic() < deadline:
            if time.monotonic() > self._deadline:
                raise Rejection(Cause.TASK_TIMEOUT, "The task's own code ran for too long in all.")
            with contextlib.suppress(TimeoutError):
                return self._channel.receive(CHECK_S)
            caller.check()
        raise Rejection(Cause.TASK_TIMEOUT, f"The task's own code ran for over {patience_s:g} s in one call.")


class WarmJudges:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        # The most recently used one comes last.
        self._judges: list[JudgeProcess] = []
        self._tasks_met = 0

    def __len__(self) -> int:
        return len(self._judges)

    def of(self, task: Task, limits: Limits) -> JudgeProcess:
        self.drop()
        # A caller's code may have left a thread running, which must not be there while another's is timed.
        for other in [judge for judge in self._judges if judge.has_run_a_callers_code]:
            if not other.serves(task, limits):
                self._end(other)
        return self._latest(task, limits)

    def expect(self, task: Task, limits: Limits) -> None:
        """Has a judge for that task begin to start, unless there is one."""
        self._latest(task, limits).start()

    def expect_another(self, like: Task, limits: Limits) -> None:
        """Whoever has brought two tasks will probably bring more, so a spare judge begins to start."""
        for unfit in [judge for judge in self._judges if judge.is_spare and not judge.serves(like, limits)]:
            self._end(unfit)
        if self._tasks_met > 1 and not any(judge.is_spare for judge in self._judges):
            self._judges.append(judge := self._fork(like, limits))
            judge.is_spare = True
            judge.start()

    def settle(self) -> None:
        """Waits until none is starting. One that fails is ended, and its task's job meets the fault anew."""
        for judge in list(self._judges):
            try:
                judge.await_start(Caller(lambda progress: None, has_left=lambda: False))
            except Rejection:
                self._end(judge)

    def drop(self, task: Task | None = None) -> None:
        """Ends that task's judge, and any that is no longer usable."""
        for judge in [judge for judge in self._judges if not judge.is_usable or judge.task == task]:
            self._end(judge)

    def close(self) -> None:
        while self._judges:
            self._judges.pop().close()

    def _latest(self, task: Task, limits: Limits) -> JudgeProcess:
        fitting = [judge for judge in self._judges if judge.serves(task, limits)]
        if judge := min(fitting, key=lambda judge: judge.is_spare, default=None):
            self._judges.remove(judge)
        self._tasks_met += judge is None
        judge = judge or self._fork(task, limits)
        judge.task, judge.is_spare = task, False
        self._judges.append(judge)
        for oldest in [other for other in self._judges if not other.is_spare][:-WARM_JUDGES]:
            self._end(oldest)
        return judge

    def _fork(self, task: Task, limits: Limits) -> JudgeProcess:
        return JudgeProcess(self._launcher.judge(task, limits), task, limits, self._launcher.device.is_gpu)

    def _end(self, judge: JudgeProcess) -> None:
        self._judges.remove(judge)
        judge.close()
