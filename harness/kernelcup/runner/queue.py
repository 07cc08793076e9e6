"""One queue for each device. Any thread adds to it, and its own thread does all that touches the device."""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from kernelcup.model.entry import digest_of
from kernelcup.model.options import Request
from kernelcup.model.task import ADAPTER_MODULE
from kernelcup.protocol import jobs
from kernelcup.runner.executor import Executor
from kernelcup.runner.gpus import Device
from kernelcup.runner.head_starts import FORKED_CREWS
from kernelcup.runner.judges import Caller, OnProgress
from kernelcup.runner.judging import outline
from kernelcup.runner.prebuilds import prebuild
from kernelcup.runner.processes import Launcher

Result = TypeVar("Result")
Work = Callable[[Executor, Caller], Result]

# The processes of a job keep up to three cores spinning, and the rest must leave the clock quiet.
CORES_PER_DEVICE = 4
MOST_BUILDERS = 32
KEPT_OUTLINES = 64


class DeviceQueue:
    def __init__(self, device: Device, secret_files: Sequence[Path] = (), devices_in_all: int = 1) -> None:
        self.launcher = Launcher(device, secret_files)
        spare_cores = len(os.sched_getaffinity(0)) // devices_in_all - CORES_PER_DEVICE
        self.builders = min(max(spare_cores, 1), MOST_BUILDERS) if device.is_gpu else 0
        self._executor = Executor(self.launcher, self._next_requests if self.builders else None)
        self._thread = ThreadPoolExecutor(1, "kernelcup-device")
        self._builders = ThreadPoolExecutor(max(self.builders, 1), "kernelcup-builder")
        self._finisher = ThreadPoolExecutor(1, "kernelcup-finisher")
        self._waiting: dict[Future[Any], Request] = {}
        """Those that are built and wait for the device, in their order."""
        self._unfinished: set[Future[Any]] = set()
        self._outlines: dict[str, Future[jobs.Outlined | None]] = {}
        self._lock = threading.RLock()
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._unfinished)

    def add(
        self,
        work: Work[Result],
        on_progress: OnProgress,
        request: Request | None = None,
        is_of_many: bool = False,
    ) -> Future[Result]:
        """The future stays pending while its work goes on, so that `cancel` stops that too.

        If the work has to wait, its `request` is built and its processes are started meanwhile.
        The future's callbacks, such as one that saves a run, do not hold up the device.
        """
        future: Future[Result] = Future()
        caller = Caller(on_progress, future.cancelled)

        def line_up() -> None:
            with self._lock:
                if request:
                    self._waiting[future] = request
                self._thread.submit(self._carry_out, work, future, caller)

        with self._lock:
            if self._is_closed:
                raise CancelledError
            if request and self.builders and self._unfinished:
                self._builders.submit(self._build_first, request, self._outline(request), caller, line_up)
            else:
                # The others could not be built before this one had ended, if their outline stood behind it.
                if request and self.builders and is_of_many:
                    self._outline(request)
                line_up()
            self._unfinished.add(future)
        return future

    def close(self) -> None:
        """Abandons what is unfinished."""
        with self._lock:
            self._is_closed, unfinished = True, list(self._unfinished)
        for future in unfinished:
            future.cancel()
        self.launcher.close()
        self._builders.shutdown()
        self._thread.shutdown()
        self._finisher.shutdown()
        self._executor.close()

    def _next_requests(self) -> list[Request]:
        with self._lock:
            wanted = (request for future, request in self._waiting.items() if not future.cancelled())
            return list(itertools.islice(wanted, FORKED_CREWS))

    def _carry_out(self, work: Work[Result], future: Future[Result], caller: Caller) -> None:
        with self._lock:
            request = self._waiting.pop(future, None)
        try:
            caller.check()
            deliver = functools.partial(future.set_result, work(self._executor, caller))
        except BaseException as error:
            deliver = functools.partial(future.set_exception, error)
        if request:
            self._executor.head_starts.forget(request)
        # First, so that a caller who sends the next entry at once finds the queue empty.
        with self._lock:
            self._unfinished.discard(future)
        if future.set_running_or_notify_cancel():
            try:
                self._finisher.submit(deliver)
            except RuntimeError:
                # Python is exiting, and lets no thread take new work. The run must still be saved.
                deliver()

    def _build_first(
        self,
        request: Request,
        outlined: Future[jobs.Outlined | None],
        caller: Caller,
        then: Callable[[], None],
    ) -> None:
        try:
            caller.check()
            if known := outlined.result():
                prebuild(request, known, self.launcher, caller)
        except CancelledError:
            pass
        finally:
            then()

    def _outline(self, request: Request) -> Future[jobs.Outlined | None]:
        task, _, choices, limits = request
        if f"{ADAPTER_MODULE}.py" in task.files:
            # The task's adapter draws the inputs in the worker, so the build need not wait for the device.
            known: Future[jobs.Outlined | None] = Future()
            known.set_result(None if task.unsupported else jobs.Outlined([]))
            return known
        chosen = choices.test, choices.case
        key = digest_of([task.version, choices.mode, chosen, choices.overrides, limits.require_sandbox])
        if key not in self._outlines:
            if len(self._outlines) == KEPT_OUTLINES:
                del self._outlines[next(iter(self._outlines))]
            self._outlines[key] = self.add(functools.partial(outline, request), lambda progress: None)
        return self._outlines[key]
