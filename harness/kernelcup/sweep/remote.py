"""The devices of a server that was started with `--evaluate`. The task travels with each order.

The server keeps nothing of an order: its answer comes back on the connection that brought it. So no caller
can get another's, and a lost connection is mended by sending the order again.
"""

import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, Generic, Literal, TypeVar

import httpx
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kernelcup.model import VERSION
from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause, Failure
from kernelcup.model.options import Choices, Limits, Request
from kernelcup.model.run import Run
from kernelcup.model.submission import Submission
from kernelcup.model.task import Task
from kernelcup.protocol.http import PROXY_FAILURES, RESTART_S, Unreachable, connect
from kernelcup.protocol.jobs import Progress
from kernelcup.results.compare import Comparison
from kernelcup.results.scoring import unjudged_run
from kernelcup.results.soundness import Soundness
from kernelcup.runner.judges import OnProgress
from kernelcup.sweep.pool import Timer

Result = TypeVar("Result")

MOST_CONNECTIONS = 128
HEARTBEAT_S = 1.0
RETRY_S = 1.0

log = logging.getLogger(__name__)


class Offer(Struct, frozen=True):
    """What the server judges with."""

    timers: set[Timer]
    device_count: int
    width: int


class Order(Struct, frozen=True):
    kind: Literal["run", "compare", "check"]
    task: Task
    submissions: list[Submission]
    choices: Choices
    limits: Limits
    release: str = VERSION
    """A task's files import from kernelcup, so both sides must have the same release."""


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
        self._unfinished: set[Future[Any]] = set()
        self._closing = threading.Event()
        self._last_answer: float | None = None

    def close(self) -> None:
        self._closing.set()
        for future in self._unfinished.copy():
            future.cancel()
        self._threads.shutdown()
        self._http.close()

    @functools.cached_property
    def _offer(self) -> Offer:
        return self._persistently(Offer, None, lambda progress: None, Future(), time.monotonic())

    @property
    def timers(self) -> set[Timer]:
        return self._offer.timers

    @property
    def device_count(self) -> int:
        return self._offer.device_count

    @property
    def width(self) -> int:
        return self._offer.width

    def submit(self, request: Request, on_progress: OnProgress = lambda progress: None) -> Future[Run]:
        task, submission, choices, limits = request

        def lost(error: Unreachable) -> Run:
            log.warning("An entry gets no reward. %s", error)
            failure = Failure(Cause.MACHINE_FAILED, str(error))
            return unjudged_run(submission, choices, failure, task.name, task.version)

        order = Order("run", task, [replace(submission, reference=None)], choices, limits)
        return self._send(Run, order, on_progress, lost)

    def compare(self, requests: list[Request]) -> Future[Comparison]:
        task, _, choices, limits = requests[0]
        submissions = [replace(request.submission, reference=None) for request in requests]
        return self._send(Comparison, Order("compare", task, submissions, choices, limits))

    def check_task(self, task: Task, limits: Limits) -> Future[Soundness]:
        return self._send(Soundness, Order("check", task, [], Choices(), limits))

    def _send(
        self,
        kind: type[Result],
        order: Order,
        on_progress: OnProgress = lambda progress: None,
        lost: Callable[[Unreachable], Result] | None = None,
    ) -> Future[Result]:
        """The future stays pending while the server works, so that `cancel` stops that too."""
        future: Future[Result] = Future()
        began = time.monotonic()

        def carry_out() -> None:
            try:
                result = self._persistently(kind, msgspec.msgpack.encode(order), on_progress, future, began)
                deliver = functools.partial(future.set_result, result)
            except BaseException as error:
                deliver = functools.partial(future.set_exception, error)
                # A server that has never answered is a wrong address, which must not pass for a bad day.
                if lost and isinstance(error, Unreachable) and self._last_answer is not None:
                    deliver = functools.partial(future.set_result, lost(error))
            self._unfinished.discard(future)
            if future.set_running_or_notify_cancel():
                deliver()

        self._unfinished.add(future)
        self._threads.submit(carry_out)
        return future

    def _persistently(
        self,
        kind: type[Result],
        order: bytes | None,
        on_progress: OnProgress,
        future: Future[Result],
        began: float,
    ) -> Result:
        """Waits out a full queue for as long as it takes, and a restart for `RESTART_S`."""
        while not future.cancelled() and not self._closing.is_set():
            try:
                return self._ask(kind, order, on_progress, future)
            except Busy as busy:
                self._closing.wait(*busy.args)
            except Unreachable:
                if self._last_answer is None or time.monotonic() - max(began, self._last_answer) > RESTART_S:
                    raise
                self._closing.wait(RETRY_S)
        raise CancelledError

    def _ask(
        self, kind: type[Result], order: bytes | None, on_progress: OnProgress, future: Future[Result]
    ) -> Result:
        decoder, told = msgspec.json.Decoder(Line[kind]), None  # type: ignore[valid-type]
        try:
            with self._http.stream("POST" if order else "GET", "judge", content=order) as response:
                self._require_success(response)
                for text in _lines_of(response):
                    self._last_answer, line = time.monotonic(), decoder.decode(text)
                    if future.cancelled():
                        raise CancelledError
                    if line.refusal:
                        raise InputError(line.refusal)
                    if line.result is not None:
                        return line.result
                    if line.progress and line.progress != told:
                        on_progress(told := line.progress)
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
