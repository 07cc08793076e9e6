"""How well the replayer resolves short kernels with a timer that ticks in 1.024 µs. It needs a GPU.

    python benchmarks/coarse_timer.py

A card from Hopper on imitates such a timer by dropping the low ten bits of its own, and its own timer gives
the true times. Each column is the median time of a kernel, less that of the shortest one, in ns.
"""

import re
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from kernelcup.cuda.programs import Program
from kernelcup.cuda.replay import stopwatch
from kernelcup.cuda.replay.addresses import HeldRange
from kernelcup.cuda.replay.context import Context
from kernelcup.cuda.replay.graph import Node

LENGTHS_NS = range(2048, 3400, 192)
SAMPLES = 40
MOST_ERROR_NS = 128
SPIN_PTX = """
.visible .entry spin(.param .u64 length) {
    .reg .u64 %end, %now;
    .reg .pred %waiting;
    ld.param.u64 %end, [length];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %waiting, %now, %end;
    @%waiting bra again;
    ret;
}
"""


def coarsened(ptx: str) -> str:
    return re.sub(r"mov.u64 (%\w+), %globaltimer;", r"\g<0> and.b64 \1, \1, -1024;", ptx)


def measure(is_coarse: bool, reads_between_ticks: bool) -> list[float]:
    stopwatch.has_coarse_timer = lambda: reads_between_ticks
    if is_coarse:
        stopwatch._PTX = coarsened(stopwatch._PTX)
        stopwatch._BETWEEN_TICKS_PTX = coarsened(stopwatch._BETWEEN_TICKS_PTX)
    context = Context(HeldRange())
    program = Program(SPIN_PTX)

    def spin(length_ns: int, stream: object) -> None:
        program.launch("spin", length_ns, stream=stream)

    medians = [
        statistics.median(context.time([Node(partial(spin, length_ns))]).device_ns for _ in range(SAMPLES))
        for length_ns in LENGTHS_NS
    ]
    return [median - medians[0] for median in medians]


def in_new_process(is_coarse: bool, reads_between_ticks: bool) -> list[float]:
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(measure, is_coarse, reads_between_ticks).result(timeout=60)


if __name__ == "__main__":
    true, plain, read = in_new_process(False, False), in_new_process(True, False), in_new_process(True, True)
    print("own timer  whole ticks  between ticks")
    for row in zip(true, plain, read, strict=True):
        print("{:9.0f}  {:11.0f}  {:13.0f}".format(*row))
    sys.exit(any(abs(one - other) > MOST_ERROR_NS for one, other in zip(true, read, strict=True)))
