"""The replayer's CUDA context, and our own kernels in it."""

from typing import Any

from kernelcup.cuda.driver import call, cuda
from kernelcup.cuda.programs import SWEEP_PTX, THREADS, L2Flush, Program
from kernelcup.cuda.replay.addresses import HeldRange, reserve_low_range
from kernelcup.cuda.replay.graph import GraphBuilder, Node
from kernelcup.cuda.replay.launches import Modules
from kernelcup.cuda.replay.stopwatch import Stopwatch
from kernelcup.protocol.replays import Reading

WIDE_BYTES = 16

_EMPTY_PTX = ".visible .entry empty() { ret; }"
_COPY_PTX = """
.visible .entry copy_{nbytes}(.param .u64 destination, .param .u64 source, .param .u64 nbytes) {{
    .reg .u32 %thread, %block, %word<4>;
    .reg .u64 %destination, %source, %nbytes, %offset;
    .reg .pred %beyond;
    ld.param.u64 %destination, [destination];
    ld.param.u64 %source, [source];
    ld.param.u64 %nbytes, [nbytes];
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    mul.wide.u32 %offset, %thread, {nbytes};
    mad.wide.u32 %offset, %block, {block_bytes}, %offset;
    setp.ge.u64 %beyond, %offset, %nbytes;
    @%beyond ret;
    add.u64 %source, %source, %offset;
    add.u64 %destination, %destination, %offset;
    ld.global.{kind} {words}, [%source];
    st.global.{kind} [%destination], {words};
    ret;
}}
"""
_COPIES = [
    _COPY_PTX.format(nbytes=nbytes, block_bytes=nbytes * THREADS, kind=kind, words=words)
    for nbytes, kind, words in [
        (WIDE_BYTES, "v4.u32", "{%word0, %word1, %word2, %word3}"),
        (1, "u8", "%word0"),
    ]
]


class Context:
    """All that the replayer keeps from one tape to the next."""

    def __init__(self, held: HeldRange) -> None:
        call(cuda.cuInit, 0)
        call(cuda.cuCtxSetCurrent, call(cuda.cuDevicePrimaryCtxRetain, 0))
        low_range = reserve_low_range()
        self._stopwatch = Stopwatch()
        self._program = Program(self._stopwatch.stamp_ptx, SWEEP_PTX, _EMPTY_PTX, *_COPIES)
        self._flush_cache = L2Flush(self._program)
        self._builder = GraphBuilder(lambda stream: self._program.launch("stamp", stream=stream))
        self.empty = [Node(lambda stream: self._program.launch("empty", stream=stream))]
        self.modules = Modules()
        self.ranges = [low_range, held.hand_to_driver()]
        self._expected: list[Node] | None = None
        self._graph: Any = None

    def expect(self, nodes: list[Node]) -> None:
        """Builds the graph for the next `time`."""
        if nodes is not self._expected:
            if self._graph is not None:
                call(cuda.cuGraphExecDestroy, self._graph)
            self._graph, self._expected = self._builder.build(nodes), nodes

    def time(self, nodes: list[Node]) -> Reading:
        """A kernel could rewrite our code or the graph's commands, so both are made anew for each replay."""
        self.expect(nodes)
        self._flush_cache()
        reading = self._stopwatch.time(self._graph, len(nodes))
        call(cuda.cuGraphExecDestroy, self._graph)
        self._graph = self._expected = None
        self._program.reload()
        return reading

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        """Copies with our own kernels. The driver's could be rewritten too, and cannot be reloaded."""
        wide_bytes = 0 if (destination | source) % WIDE_BYTES else nbytes - nbytes % WIDE_BYTES
        for unit_bytes, start, count in [(WIDE_BYTES, 0, wide_bytes), (1, wide_bytes, nbytes - wide_bytes)]:
            if blocks := -(-count // (unit_bytes * THREADS)):
                words = destination + start, source + start, count
                self._program.launch(f"copy_{unit_bytes}", *words, blocks=blocks, threads=THREADS)
