"""Works out which steps wait for which, by CUDA's rules for streams, events and the host's own waiting.

A set of steps is an integer with a bit for each. Every such set here holds all that its members wait for.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from kernelcup.cuda.tape import Operation, Step


class Stream(NamedTuple):
    key: Hashable
    is_blocking: bool
    """A blocking stream and the legacy stream wait for each other."""


LEGACY = Stream("legacy", is_blocking=True)


class Ordering:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._reached: list[int] = []
        """For each step, the set of itself and all that it waits for."""
        self._streams: defaultdict[Stream, int] = defaultdict(int)
        self._events: defaultdict[int, int] = defaultdict(int)
        self._awaited = 0

    def add(self, operation: Operation, after: int) -> int:
        direct, left = [], after
        while left:
            direct.append(left.bit_length() - 1)
            left &= ~self._reached[direct[-1]]
        self._reached.append(after | 1 << len(self.steps))
        self.steps.append(Step(operation, direct))
        return self._reached[-1]

    def enqueue(self, operation: Operation, stream: Stream) -> None:
        self.hold(stream, self.add(operation, self.ahead_of(stream)))

    def ahead_of(self, stream: Stream) -> int:
        """The set of steps that the stream's next step would wait for."""
        steps = self._awaited | self._streams[stream]
        for other, queued in self._streams.items():
            if LEGACY in (stream, other) and stream.is_blocking and other.is_blocking:
                steps |= queued
        return steps

    def hold(self, stream: Stream, steps: int) -> None:
        self._streams[stream] |= steps

    def record_event(self, event: int, stream: Stream) -> None:
        self._events[event] = self.ahead_of(stream)

    def wait_for_event(self, event: int, stream: Stream | None) -> None:
        """Without a stream, it is the host that waits."""
        if stream:
            self.hold(stream, self._events[event])
        else:
            self._awaited |= self._events[event]

    def synchronize(self, stream: Stream | None) -> None:
        """The host waits for one stream, or for all."""
        self._awaited |= self.ahead_of(stream) if stream else (1 << len(self.steps)) - 1
