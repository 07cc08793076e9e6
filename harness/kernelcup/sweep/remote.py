"""The devices of a server that was started with `--evaluate`. The task travels with each order.

The server keeps nothing of an order: its answer comes back on the connection that brought it. So no caller
can get another's, and a lost connection is mended by sending the order again.
"""

import functools
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import httpx
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause
from kernelcup.model.run import Run
from kernelcup.protocol.http import PROXY_FAILURES, RESTART_S, Unreachable, connect
from kernelcup.protocol.jobs import Progress
from kernelcup.results.compare import Comparison
from kernelcup.results.soundness import Soundness
from kernelcup.runner.judges import Caller, OnProgress
from kernelcup.sweep.pool import Capacity, Order, Timer, settle

Result = TypeVar("Result")

MOST_CONNECTIONS = 128
HEARTBEAT_S = 1.0
RETRY_S = 1.0
RESULT_TYPES: dict[str, type] = {"run": Run, "compare": Comparison, "check": Soundness}

log = logging.getLogger(__name__)


class Offer(Struct, frozen=True):
    """What the server judges with."""

    capacity: Capacity
    timers: set[Timer]


class Line(Struct, Generic[Result], frozen=True, omit_defaults=True):
    """One line of an answer. The server sends one at each heartbeat, until there is a result or a refusal."""

    progress: Progress | None = None
    result: Result | None = None
    refusal: str | None = None


class Busy(Exception):
    """Holds the seconds after which to try again."""


class ServerPool:
    def __init__(self, url: str) -> None:
        self._url, self._http = connect(url, limits=httpx.Limits(max_connections=None))
        self._threads = ThreadPoolExecutor(MOST_CONNECTIONS, "kernelcup-server")
        self._closing = threading.Event()
        self._last_answer: float | None = None

    def close(self) -> None:
        self._closing.set()
        self._threads.shutdown()
        self._http.close()

    @functools.cached_property
    def _offer(self) -> Offer:
        caller = Caller(lambda progress: None, self._closing.is_set)
        return self._persistently(Offer, None, caller, time.monotonic())

    @property
    def capacity(self) -> Capacity:
        return self._offer.capacity

    @property
    def timers(self) -> set[Timer]:
        return self._offer.timers

    def submit(self, order: Order, on_progress: OnProgress) -> Future[Any]:
        future: Future[Any] = Future()
        caller = Caller(on_progress, lambda: future.cancelled() or self._closing.is_set())
        work = self._threads.submit(self._carry_out, order, caller, time.monotonic())

        def deliver(_: object) -> None:
            if caller.has_left():
                future.cancel()
            settle(future, work.result)

        work.add_done_callback(deliver)
        return future

    def _carry_out(self, order: Order, caller: Caller, began: float) -> Any:
        # The task has been made from the reference, which need not travel too.
        bare = replace(order, submissions=[replace(sent, reference=None) for sent in order.submissions])
        try:
            return self._persistently(RESULT_TYPES[order.kind], msgspec.msgpack.encode(bare), caller, began)
        except Unreachable as error:
            # A server that has never answered is a wrong address, which must not pass for a bad day.
            if self._last_answer is None:
                raise
            run = order.unjudged(Cause.MACHINE_FAILED, str(error))
            log.warning("An entry gets no reward. %s", error)
            return run

    def _persistently(self, kind: type[Result], order: bytes | None, caller: Caller, began: float) -> Result:
        """Waits out a full queue for as long as it takes, and a restart for `RESTART_S`."""
        while True:
            caller.check()
            try:
                return self._ask(kind, order, caller)
            except Busy as busy:
                self._closing.wait(*busy.args)
            except Unreachable:
                if self._last_answer is None or time.monotonic() - max(began, self._last_answer) > RESTART_S:
                    raise
                self._closing.wait(RETRY_S)

    def _ask(self, kind: type[Result], order: bytes | None, caller: Caller) -> Result:
        decoder, told = msgspec.json.Decoder(Line[kind]), None  # type: ignore[valid-type]
        try:
            with self._http.stream("POST" if order else "GET", "judge", content=order) as response:
                self._require_success(response)
                for text in _lines_of(response):
                    self._last_answer, line = time.monotonic(), decoder.decode(text)
                    caller.check()
                    if line.refusal:
                        raise InputError(line.refusal)
                    if line.result is not None:
                        return line.result
                    if line.progress and line.progress != told:
                        caller.tell(told := line.progress)
        except (httpx.HTTPError, UnicodeError) as error:
            raise Unreachable(f"The server {self._url} cannot be reached: {error}") from None
        except msgspec.DecodeError:
            raise self._stranger() from None
        raise Unreachable(f"The server {self._url} stopped before it answered.")

    def _require_success(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        if response.status_code in PROXY_FAILURES:
            raise Unreachable(f"The server {self._url} cannot be reached: {response.reason_phrase}")
        if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
            self._last_answer, wait = time.monotonic(), response.headers.get("retry-after", "")
            raise Busy(int(wait) if wait.isdecimal() else RETRY_S)
        if response.status_code == httpx.codes.NOT_FOUND:
            raise self._stranger()
        refusal = msgspec.json.decode(response.read(), type=dict[str, Any]).get("message")
        raise InputError(refusal) if refusal else self._stranger()

    def _stranger(self) -> InputError:
        return InputError(f"{self._url} does not answer as `kernelcup serve --evaluate` does.")


def _lines_of(response: httpx.Response) -> Iterator[bytes]:
    """httpx's `iter_lines` would also end a line at characters that JSON leaves inside its strings."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
