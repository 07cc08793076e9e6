"""The trusted side of the talk with a worker: deadlines, and no trust."""

import contextlib
import math
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from kernelcup.model.failure import Cause, Rejection
from kernelcup.protocol import calls
from kernelcup.protocol.channel import BadMessage, Channel, ChannelClosed

Expected = TypeVar("Expected", bound=calls.Message)

HEARTBEAT_S = 0.5
MOST_USED_NAMES = 500
# An interpreter that began a program within this last share of the deadline was still getting on.
STILL_INTERPRETING = 0.25


class WorkerClient:
    """Time spent waiting for the worker counts against one of two deadlines: building, or running."""

    def __init__(
        self,
        connection: socket.socket,
        timeout_s: float,
        build_timeout_s: float,
        heartbeat: Callable[[bool], None],
    ) -> None:
        self._channel: Channel[calls.Reply] = Channel(connection, calls.Reply, calls.REPLY_LIMIT_BYTES)
        self._allowed_s = {False: timeout_s, True: build_timeout_s}
        self._left_s = dict(self._allowed_s)
        self.is_building = False
        self._share_left_when_interpreting = 1.0
        self._heartbeat = heartbeat
        self.used: dict[str, set[str]] = {"kernel": set(), "module": set()}

    @property
    def share_left(self) -> float:
        """The share of the time for running that is left."""
        return self._left_s[False] / self._allowed_s[False]

    def close(self) -> None:
        self._channel.close()

    def start_deadlines(self) -> None:
        """The worker's own start-up is not the entry's time."""
        self._left_s = dict(self._allowed_s)

    @contextlib.contextmanager
    def apart(self, most_s: float = math.inf) -> Iterator[None]:
        """Gives the calls that the judge adds to the task's cases a deadline of their own."""
        left_s, self._left_s = self._left_s, {key: min(s, most_s) for key, s in self._allowed_s.items()}
        try:
            yield
        finally:
            self._left_s = left_s

    def suspend_deadlines(self, grace_s: float) -> None:
        self._left_s = dict.fromkeys(self._left_s, grace_s)

    def say(self, request: calls.Request, descriptors: Sequence[int] = ()) -> None:
        try:
            self._channel.send(request, descriptors, self._left_s[False])
        except ChannelClosed:
            # Its last words may be waiting unread, and say why. The next `expect` finds out.
            pass
        except TimeoutError:
            raise self._timeout() from None

    def expect(self, *kinds: type[Expected], spin_s: float = 0.0) -> Expected:
        while True:
            reply = self._next(spin_s)
            if isinstance(reply, kinds):
                return reply
            if isinstance(reply, calls.Failed) and reply.cause in calls.WORKER_CAUSES:
                raise Rejection(reply.cause, reply.message, headline=reply.headline, location=reply.location)
            if isinstance(reply, calls.Building):
                self.is_building = reply.active
            elif isinstance(reply, calls.Interpreting):
                self._share_left_when_interpreting = self.share_left
            elif isinstance(reply, calls.Used):
                if len(names := self.used[reply.kind]) < MOST_USED_NAMES:
                    names.add(reply.name)
            elif reply is not None:
                raise Rejection(Cause.FORGED_MESSAGE, f"The worker sent {type(reply).__name__} out of turn.")
            if self._left_s[self.is_building] <= 0:
                raise self._timeout()
            self._heartbeat(self.is_building)

    def _next(self, spin_s: float) -> calls.Reply | None:
        started = time.monotonic()
        try:
            return self._channel.receive(min(HEARTBEAT_S, self._left_s[self.is_building]), spin_s)
        except TimeoutError:
            return None
        except ChannelClosed:
            # The runner knows how it ended, and says so instead.
            raise Rejection(Cause.CRASH, "The entry's process went away.") from None
        except BadMessage as error:
            raise Rejection(Cause.FORGED_MESSAGE, f"The worker sent a malformed message: {error}.") from None
        finally:
            self._left_s[self.is_building] -= time.monotonic() - started

    def _timeout(self) -> Rejection:
        after = f"after {self._allowed_s[self.is_building]:g} s"
        if self.is_building:
            return Rejection(
                Cause.BUILD_TIMEOUT, f"The entry was still building {after} (see --build-timeout)."
            )
        if self._share_left_when_interpreting < STILL_INTERPRETING:
            message = (
                f"The entry needs a GPU: Triton's interpreter was still at work {after} (see --timeout)."
            )
            return Rejection(Cause.INTERPRETER_GAP, message)
        return Rejection(Cause.RUN_TIMEOUT, f"The entry was still running {after} (see --timeout).")
