"""Typed, bounded messages over a Unix socket."""

import math
import os
import select
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec

Incoming = TypeVar("Incoming")

HEADER_BYTES = 4
READ_BYTES = 1 << 16
MAX_DESCRIPTORS = 8
TRUSTED_LIMIT_BYTES = 1 << 30

_ENCODER = msgspec.msgpack.Encoder()


class ChannelClosed(Exception):
    pass


class BadMessage(Exception):
    pass


class Channel(Generic[Incoming]):
    """Given `limit_bytes`, the peer is untrusted: its messages are capped and its descriptors dropped."""

    def __init__(self, connection: socket.socket, incoming: Any, limit_bytes: int | None = None) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)
        self._limit_bytes = limit_bytes or TRUSTED_LIMIT_BYTES
        self._trusted = limit_bytes is None
        self._received = bytearray()
        self._descriptors: list[int] = []
        self._sending = threading.Lock()

    def close(self) -> None:
        self._connection.close()

    def take_descriptors(self) -> list[int]:
        """The descriptors that have arrived since the last call. The caller closes them."""
        taken, self._descriptors = self._descriptors, []
        return taken

    def send(self, message: object, descriptors: Sequence[int] = (), timeout_s: float = math.inf) -> None:
        packet = bytearray(HEADER_BYTES)
        _ENCODER.encode_into(message, packet, HEADER_BYTES)
        packet[:HEADER_BYTES] = (len(packet) - HEADER_BYTES).to_bytes(HEADER_BYTES, "little")
        unsent = memoryview(packet)
        deadline = time.monotonic() + timeout_s
        with self._sending:
            while unsent:
                try:
                    if descriptors:
                        sent = socket.send_fds(self._connection, [unsent], descriptors)
                    else:
                        sent = self._connection.send(unsent)
                except BlockingIOError:
                    self._wait(select.POLLOUT, deadline)
                except OSError as error:
                    raise ChannelClosed from error
                else:
                    unsent, descriptors = unsent[sent:], ()

    def receive(self, timeout_s: float = math.inf, spin_s: float = 0.0) -> Incoming:
        """Polls for `spin_s` before it sleeps, since waking up takes tens of microseconds.

        After a TimeoutError it may be called again: a half-read message is kept.
        """
        started = time.monotonic()
        while (body := self._next_body()) is None:
            try:
                self._read()
            except BlockingIOError:
                if time.monotonic() - started >= spin_s:
                    self._wait(select.POLLIN, started + timeout_s)
                os.sched_yield()
            except OSError as error:
                raise ChannelClosed from error
        try:
            return self._decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadMessage(str(error)) from None

    def _next_body(self) -> memoryview | None:
        if len(self._received) < HEADER_BYTES:
            return None
        size = int.from_bytes(self._received[:HEADER_BYTES], "little")
        if size > self._limit_bytes:
            raise BadMessage(f"a message of {size:,} bytes is over the limit of {self._limit_bytes:,}")
        end = HEADER_BYTES + size
        if len(self._received) < end:
            return None
        body, self._received = memoryview(self._received)[HEADER_BYTES:end], self._received[end:]
        return body

    def _read(self) -> None:
        if self._trusted:
            chunk, descriptors, _, _ = socket.recv_fds(self._connection, READ_BYTES, MAX_DESCRIPTORS)
            self._descriptors += descriptors
        else:
            chunk = self._connection.recv(READ_BYTES)
        if not chunk:
            raise ChannelClosed
        self._received += chunk

    def _wait(self, event: int, deadline: float) -> None:
        poller = select.poll()
        poller.register(self._connection, event)
        while (remaining_s := deadline - time.monotonic()) > 0:
            if poller.poll(min(remaining_s, 3600) * 1000):
                return
        raise TimeoutError
