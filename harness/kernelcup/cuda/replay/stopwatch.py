"""Times a tape between two runs of one small kernel, the stamp, which shares two words with the host.

Before the tape, the stamp publishes the GPU's time until the host names a moment, and then waits for that
moment. After the tape, it publishes the time once. So a reading begins at a moment that the host chose and
remembers, and ends with a write that follows all of the tape's: a kernel that finds the words can only
lengthen it. The stamp has no parameters, since those would lie in memory too.

An event would need no code, but its time passes through the host's memory, and drifts by 0.2 µs.
"""

import ctypes
import threading
import time
from typing import Any

from kernelcup.cuda.driver import call, cuda
from kernelcup.protocol.replays import Reading

# This is long enough for the GPU's time to reach the host, and for the host's answer to reach the GPU.
LEAD_NS = 10_000
CACHE_LINE_BYTES = 64
# The driver's queue holds about a thousand launches. Beyond that, launching a graph may wait for its first
# kernel, the stamp, to end. Another thread then releases the stamp, once the queue has had time to fill.
FEW_NODES = 200
FILLING_S = 0.02

_PTX = """
.visible .entry stamp() {{
    .reg .u64 %words, %now, %release;
    .reg .pred %waiting;
    mov.u64 %words, {address};
publish:
    mov.u64 %now, %globaltimer;
    st.volatile.global.u64 [%words], %now;
    ld.volatile.global.u64 %release, [%words + {release_offset}];
    setp.eq.u64 %waiting, %release, 0;
    @%waiting bra publish;
wait:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %waiting, %now, %release;
    @%waiting bra wait;
    ret;
}}
"""


class Stopwatch:
    def __init__(self) -> None:
        address = int(call(cuda.cuMemHostAlloc, 2 * CACHE_LINE_BYTES, cuda.CU_MEMHOSTALLOC_DEVICEMAP))
        self._now = ctypes.c_uint64.from_address(address)
        self._release = ctypes.c_uint64.from_address(address + CACHE_LINE_BYTES)
        self._started_ns = self._released_ns = 0
        self.stamp_ptx = _PTX.format(address=address, release_offset=CACHE_LINE_BYTES)

    def time(self, graph: Any, nodes: int) -> Reading:
        """The graph begins and ends with the stamp, and follows what the default stream holds."""
        self._now.value = self._release.value = self._released_ns = 0
        if nodes <= FEW_NODES:
            call(cuda.cuGraphLaunch, graph, 0)
        else:
            self._launch_many(graph)
        if not self._released_ns:
            self._start()
        # The driver's own waiting would return 15 µs later from a long kernel than from a short one.
        while cuda.cuStreamQuery(0)[0] == cuda.CUresult.CUDA_ERROR_NOT_READY:
            pass
        host_ns = time.perf_counter_ns() - self._started_ns - LEAD_NS
        call(cuda.cuCtxSynchronize)
        return Reading(self._now.value - self._released_ns, host_ns)

    def _launch_many(self, graph: Any) -> None:
        if_blocked = threading.Timer(FILLING_S, self._start)
        if_blocked.start()
        call(cuda.cuGraphLaunch, graph, 0)
        if_blocked.cancel()
        if_blocked.join()

    def _start(self) -> None:
        while not self._now.value:
            pass
        self._started_ns = time.perf_counter_ns()
        self._release.value = self._released_ns = self._now.value + LEAD_NS
