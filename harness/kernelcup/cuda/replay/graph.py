"""Builds a CUDA graph by capturing launches, with a stamp before them all and one after."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernelcup.cuda.driver import call, cuda

Launch = Callable[[Any], None]
"""A function that puts some work on the stream that it is given."""


class Node(NamedTuple):
    launch: Launch
    after: Sequence[int] = ()
    overlaps: bool = False


class GraphBuilder:
    def __init__(self, stamp: Launch) -> None:
        self._stamp = stamp
        self._streams: list[Any] = []
        self._events: list[Any] = []

    def build(self, nodes: Sequence[Node]) -> Any:
        # A kernel may end before the one that it overlaps, so the last stamp waits for that one as well.
        followed = {earlier for node in nodes if not node.overlaps for earlier in node.after}
        ends = [number + 1 for number in reversed(range(len(nodes))) if number not in followed]
        inner = (node._replace(after=[earlier + 1 for earlier in node.after] or [0]) for node in nodes)
        origin = self._stream(0)
        call(cuda.cuStreamBeginCapture, origin, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        ended = self._launch_all([Node(self._stamp), *inner, Node(self._stamp, ends)])
        call(cuda.cuStreamWaitEvent, origin, ended, 0)
        graph = call(cuda.cuStreamEndCapture, origin)
        try:
            return call(cuda.cuGraphInstantiate, graph, 0)
        finally:
            call(cuda.cuGraphDestroy, graph)

    def _launch_all(self, nodes: list[Node]) -> Any:
        """A node continues the stream of a node that it waits for, if that one is still the stream's last."""
        while len(self._events) < len(nodes):
            self._events.append(call(cuda.cuEventCreate, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        unused = map(self._stream, itertools.count())
        last_in: dict[int, Any] = {}
        for number, node in enumerate(nodes):
            continued = next((earlier for earlier in node.after if earlier in last_in), None)
            stream = last_in[number] = next(unused) if continued is None else last_in.pop(continued)
            for earlier in set(node.after) - {continued}:
                call(cuda.cuStreamWaitEvent, stream, self._events[earlier], 0)
            node.launch(stream)
            call(cuda.cuEventRecord, self._events[number], stream)
        return self._events[len(nodes) - 1]

    def _stream(self, number: int) -> Any:
        if number == len(self._streams):
            self._streams.append(call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        return self._streams[number]
