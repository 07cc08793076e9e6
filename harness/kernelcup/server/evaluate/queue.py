"""The work that the server has accepted, which is bounded, and the limits that it runs under."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace
from starlette.exceptions import HTTPException

from kernelcup.api import Judge
from kernelcup.model.errors import InputError
from kernelcup.model.options import Limits
from kernelcup.protocol.jobs import Progress
from kernelcup.runner.judges import OnProgress
from kernelcup.runner.processes import memory_limit_bytes

# This is KernelGYM's own limit. It applies where the operator sets no timeout.
LONGEST_TIMEOUT_S = 3600.0
# The weight of the latest interval between two results, in their running mean.
PACE_WEIGHT = 0.1
LONGEST_RETRY_S = 60


class Work:
    def __init__(self, submit: Callable[[OnProgress], Future[Any]]) -> None:
        self.progress = Progress("waiting")
        self.future = asyncio.wrap_future(submit(lambda progress: setattr(self, "progress", progress)))
        """Cancelling it stops the work."""


class Queue:
    """Only the event loop's thread may use it."""

    def __init__(self, judge: Judge, limits: Limits, places: int) -> None:
        self.judge, self.places, self.finished = judge, places, 0
        self._limits = limits
        self._unfinished: set[asyncio.Future[Any]] = set()
        self._pace_s, self._last_result = 1.0, 0.0

    def __len__(self) -> int:
        return len(self._unfinished)

    def require_room(self, count: int) -> None:
        if count > self.places:
            raise InputError(f"The batch has {count} tasks, and the whole queue has {self.places} places.")
        if (lacking := len(self) + count - self.places) > 0:
            wait_s = min(math.ceil(lacking * self._pace_s), LONGEST_RETRY_S)
            message = f"The queue's {self.places} places are taken. Try again in {wait_s} s."
            raise HTTPException(429, message, {"Retry-After": str(wait_s)})

    def hold(self, submit: Callable[[OnProgress], Future[Any]]) -> Work:
        """Starts some work, which has a place until it ends."""
        if not self._unfinished:
            self._last_result = time.monotonic()
        self._unfinished.add((work := Work(submit)).future)
        work.future.add_done_callback(self._release)
        return work

    def allowed(self, asked: Limits) -> Limits:
        """A caller may lower the operator's limits, and never raise them."""
        if asked.dump_folder:
            raise InputError("A server saves no tensors. Judge the entry on this machine to dump them.")
        given = asked.timeout_s, asked.build_timeout_s, asked.memory_limit_gb
        if not all(limit is None or limit > 0 for limit in given):
            raise InputError("A limit must be a number above 0.")
        ours = self._limits
        timeout_s = min(asked.timeout_s or math.inf, ours.timeout_s or LONGEST_TIMEOUT_S)
        memory_gb = ours.memory_limit_gb
        if asked.memory_limit_gb is not None:
            memory_gb = min(asked.memory_limit_gb, memory_limit_bytes(ours) / 1e9)
        return replace(
            asked,
            timeout_s=timeout_s,
            build_timeout_s=min(asked.build_timeout_s, ours.build_timeout_s),
            memory_limit_gb=memory_gb,
            require_sandbox=asked.require_sandbox or ours.require_sandbox,
        )

    def _release(self, held: asyncio.Future[Any]) -> None:
        self._unfinished.discard(held)
        if not held.cancelled():
            interval_s, self._last_result = time.monotonic() - self._last_result, time.monotonic()
            self._pace_s += PACE_WEIGHT * (interval_s - self._pace_s)
            self.finished += 1
