"""Times a tape between two runs of one small kernel, the stamp, which shares two words with the host.

Before the tape, the stamp publishes the GPU's time until the host names a moment, and then waits for that
moment. After the tape, it publishes the time once. So a reading begins at a moment that the host chose and
remembers, and ends with a write that follows all of the tape's: a kernel that finds the words can only
lengthen it. The stamp has no parameters, since those would lie in memory too.

An event would need no code, but its time passes through the host's memory, and drifts by 0.2 µs.

The host's own clock checks each reading. It stops when the stream, after the closing stamp, writes a random
number to a third word. Asking the driver instead takes microseconds longer whenever the host is busy, and
that would be charged to the tape.

Before Hopper the GPU's timer ticks only once in 1.024 µs. The opening stamp ends just as the timer ticks, so
the start is sharp all the same. The closing stamp counts its processor's cycles up to the next ticks, and
works out from them when it began.
"""

import ctypes
import secrets
import threading
import time
from typing import Any

from kernelcup.cuda.abilities import has_coarse_timer
from kernelcup.cuda.driver import call, cuda
from kernelcup.protocol.replays import Reading

# This is long enough for the GPU's time to reach the host, and for the host's answer to reach the GPU.
# It is a whole number of ticks on every card.
LEAD_NS = 10_240
CACHE_LINE_BYTES = 64
# The driver's queue holds about a thousand launches. Beyond that, launching a graph may wait for its first
# kernel, the stamp, to end. Another thread then releases the stamp, once the queue has had time to fill.
FEW_NODES = 200
FILLING_S = 0.02
# After a fault the stream writes nothing, so the driver is asked too, every few milliseconds.
LOOKS_FOR_A_QUERY = 50_000
# The length of a cycle is measured over all but two of these ticks.
COUNTED_TICKS = 8

_PTX = """
.visible .entry stamp() {{
    .reg .u64 %words, %now, %release;
    .reg .pred %waiting;
    mov.u64 %words, {address};{between_ticks}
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
_BETWEEN_TICKS_PTX = f"""
    .reg .u64 %began, %cycle, %before, %ticks, %first, %first_cycle, %early;
    .reg .pred %is_first, %is_closing;
    mov.u64 %began, %clock64;
    mov.u64 %before, %globaltimer;
    mov.u64 %ticks, 0;
tick:
    mov.u64 %now, %globaltimer;
    setp.eq.u64 %waiting, %now, %before;
    @%waiting bra tick;
    mov.u64 %cycle, %clock64;
    mov.u64 %before, %now;
    // The very first tick is not used. It may be noticed late, while this code is fetched into a cold cache.
    setp.eq.u64 %is_first, %ticks, 1;
    @%is_first mov.u64 %first, %now;
    @%is_first mov.u64 %first_cycle, %cycle;
    add.u64 %ticks, %ticks, 1;
    setp.lt.u64 %waiting, %ticks, {COUNTED_TICKS};
    @%waiting bra tick;
    // The stamp began at first - (first_cycle - began) * (now - first) / (cycle - first_cycle).
    sub.u64 %early, %first_cycle, %began;
    sub.u64 %now, %now, %first;
    sub.u64 %cycle, %cycle, %first_cycle;
    mul.lo.u64 %early, %early, %now;
    div.u64 %early, %early, %cycle;
    sub.u64 %now, %first, %early;
    ld.volatile.global.u64 %release, [%words + {CACHE_LINE_BYTES}];
    setp.ne.u64 %is_closing, %release, 0;
    @%is_closing st.volatile.global.u64 [%words], %now;
    @%is_closing ret;"""


class Stopwatch:
    def __init__(self) -> None:
        address = int(call(cuda.cuMemHostAlloc, 3 * CACHE_LINE_BYTES, cuda.CU_MEMHOSTALLOC_DEVICEMAP))
        self._now = ctypes.c_uint64.from_address(address)
        self._release = ctypes.c_uint64.from_address(address + CACHE_LINE_BYTES)
        self._ended = ctypes.c_uint32.from_address(address + 2 * CACHE_LINE_BYTES)
        self._started_ns = self._released_ns = 0
        between_ticks = _BETWEEN_TICKS_PTX if has_coarse_timer() else ""
        self.stamp_ptx = _PTX.format(
            address=address, release_offset=CACHE_LINE_BYTES, between_ticks=between_ticks
        )

    def time(self, graph: Any, nodes: int) -> Reading:
        """The graph begins and ends with the stamp, and follows what the default stream holds."""
        self._now.value = self._release.value = self._ended.value = self._released_ns = 0
        token = secrets.randbits(32) | 1
        (self._launch if nodes <= FEW_NODES else self._launch_many)(graph, token)
        if not self._released_ns:
            self._start()
        host_ns = self._await_end_ns(token) - self._started_ns - LEAD_NS
        call(cuda.cuCtxSynchronize)
        return Reading(self._now.value - self._released_ns, host_ns)

    def _launch(self, graph: Any, token: int) -> None:
        call(cuda.cuGraphLaunch, graph, 0)
        call(cuda.cuStreamWriteValue32, 0, ctypes.addressof(self._ended), token, 0)

    def _launch_many(self, graph: Any, token: int) -> None:
        if_blocked = threading.Timer(FILLING_S, self._start)
        if_blocked.start()
        self._launch(graph, token)
        if_blocked.cancel()
        if_blocked.join()

    def _start(self) -> None:
        while not self._now.value:
            pass
        self._started_ns = time.perf_counter_ns()
        self._release.value = self._released_ns = self._now.value + LEAD_NS

    def _await_end_ns(self, token: int) -> int:
        while True:
            for _ in range(LOOKS_FOR_A_QUERY):
                if self._ended.value == token:
                    return time.perf_counter_ns()
            if cuda.cuStreamQuery(0)[0] != cuda.CUresult.CUDA_ERROR_NOT_READY:
                return time.perf_counter_ns()
