"""Watches one process and all that it starts, and ends them together."""

import contextlib
import os
import select
import signal
import socket
import time

import psutil

from kernelcup.protocol.processes import MAX_OUTPUT_BYTES, MAX_PROCESSES, Ended, Limit

KEPT_OUTPUT_BYTES = 4000
POLL_S = 0.05


class Excerpt:
    """Keeps the start and the end of what a process prints."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._head = self._tail = b""

    def add(self, chunk: bytes) -> None:
        room = KEPT_OUTPUT_BYTES - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[room:])[-KEPT_OUTPUT_BYTES:]
        self.nbytes += len(chunk)

    def __str__(self) -> str:
        skipped = self.nbytes - len(self._head) - len(self._tail)
        gap = f"\n[{skipped:,} bytes left out]\n".encode() if skipped else b""
        return (self._head + gap + self._tail).decode(errors="replace")


class Supervisor:
    """Its process must inherit orphans, so that nothing escapes by leaving its parent or its session."""

    def __init__(self, child: int, output: int, lifeline: socket.socket, memory_limit_bytes: int) -> None:
        self._child, self._output, self._lifeline = child, output, lifeline
        self._memory_limit_bytes = memory_limit_bytes
        self._printed = Excerpt()
        self._returncode: int | None = None
        os.set_blocking(output, False)

    def watch(self) -> Ended:
        """Waits until the child ends or passes a limit, or the runner lets go of the lifeline."""
        exceeded = self._wait()
        returncode = self._returncode
        self._end_family()
        while self._printed.nbytes <= MAX_OUTPUT_BYTES and self._read_output():
            pass
        return Ended(returncode=returncode, exceeded=exceeded, output=str(self._printed))

    def _wait(self) -> Limit | None:
        watched = [self._lifeline.fileno(), self._output]
        next_census = 0.0
        while self._reap() and self._returncode is None:
            ready, _, _ = select.select(watched, [], [], POLL_S)
            if self._lifeline.fileno() in ready:
                break
            if self._output in ready and not self._read_output():
                watched.remove(self._output)
            if self._printed.nbytes > MAX_OUTPUT_BYTES:
                return "output"
            if time.monotonic() > next_census:
                if exceeded := self._census():
                    return exceeded
                next_census = time.monotonic() + POLL_S
        return None

    def _read_output(self) -> bool:
        try:
            chunk = os.read(self._output, 1 << 16)
        except BlockingIOError:
            return False
        self._printed.add(chunk)
        return bool(chunk)

    def _census(self) -> Limit | None:
        family = psutil.Process().children(recursive=True)
        if len(family) > MAX_PROCESSES:
            return "processes"
        # Resident sizes are quick to read but count a shared page many times, so the exact shares decide.
        with contextlib.suppress(psutil.NoSuchProcess):
            if sum(member.memory_info().rss for member in family) > self._memory_limit_bytes:
                return "memory" if sum(map(_share_bytes, family)) > self._memory_limit_bytes else None
        return None

    def _reap(self) -> bool:
        """Collects the children that have ended, and tells whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._child:
                    self._returncode = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _end_family(self) -> None:
        if os.getpid() == 1:
            # This ends the whole namespace faster than any process can fork. Our own exit would do that too,
            # but would first close the pipe, and the entry would have time to report that as its error.
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.SIGKILL)
            return
        while self._reap():
            for member in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            time.sleep(0.002)


def _share_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().pss
    except psutil.AccessDenied:
        return process.memory_info().rss
