"""The judge's side of the talk with a worker: deadlines, and no trust."""

import socket
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from kernelcup.judge.rejection import Rejection
from kernelcup.model.run import Verdict
from kernelcup.protocol import calls
from kernelcup.protocol.channel import BadMessage, Channel, ChannelClosed

Expected = TypeVar("Expected", bound=calls.Message)

HEARTBEAT_S = 0.5

_VERDICTS: dict[calls.Cause, Verdict] = {
    "build": Verdict.COMPILE_ERROR,
    "exception": Verdict.RUNTIME_ERROR,
    "memory": Verdict.OUT_OF_MEMORY,
    "hardware": Verdict.UNSUPPORTED,
    "output": Verdict.WRONG_ANSWER,
}


class Conversation:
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
        self._building = False
        self._heartbeat = heartbeat

    def close(self) -> None:
        self._channel.close()

    def start_deadlines(self) -> None:
        """The worker's own start-up is not the entry's time."""
        self._left_s = dict(self._allowed_s)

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
            if isinstance(reply, calls.Failed):
                raise Rejection(_VERDICTS[reply.cause], reply.message)
            if isinstance(reply, calls.Building):
                self._building = reply.active
            elif reply is not None:
                raise Rejection(Verdict.VIOLATION, f"The worker sent {type(reply).__name__} out of turn.")
            if self._left_s[self._building] <= 0:
                raise self._timeout()
            self._heartbeat(self._building)

    def _next(self, spin_s: float) -> calls.Reply | None:
        started = time.monotonic()
        try:
            return self._channel.receive(min(HEARTBEAT_S, self._left_s[self._building]), spin_s)
        except TimeoutError:
            return None
        except ChannelClosed:
            raise Rejection(Verdict.RUNTIME_ERROR, "", worker_lost=True) from None
        except BadMessage as error:
            raise Rejection(Verdict.VIOLATION, f"The worker sent a malformed message: {error}.") from None
        finally:
            self._left_s[self._building] -= time.monotonic() - started

    def _timeout(self) -> Rejection:
        doing, flag = ("building", "--build-timeout") if self._building else ("running", "--timeout")
        allowed_s = self._allowed_s[self._building]
        return Rejection(Verdict.TIMEOUT, f"The entry was still {doing} after {allowed_s:g} s (see {flag}).")
