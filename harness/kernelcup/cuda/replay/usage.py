"""What each kernel of a tape takes of the card: time, registers, memory and room on the multiprocessors."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from kernelcup.cuda.abilities import attribute
from kernelcup.cuda.driver import attempt, call, cuda
from kernelcup.cuda.replay.launches import Modules
from kernelcup.cuda.tape import Kernel, Tape
from kernelcup.model.profile import Counters, KernelUse

MOST_KERNELS = 16
NAME_CHARACTERS = 120
WARP_THREADS = 32

Timed = tuple[float, Kernel, Counters | None]


def kernel_uses(
    tape: Tape, modules: Modules, times_ms: Sequence[float], counters: dict[int, Counters]
) -> list[KernelUse]:
    """Takes times and counters by step, and gives the kernels that take longest, in that order."""
    launches: defaultdict[tuple[int, str], list[Timed]] = defaultdict(list)
    for number, step in enumerate(tape.steps):
        if isinstance(kernel := step.operation, Kernel):
            launches[kernel.binary, kernel.name].append((times_ms[number], kernel, counters.get(number)))
    longest = sorted(launches.values(), key=_total_us, reverse=True)[:MOST_KERNELS]
    return [_use(timed, tape, modules) for timed in longest]


def _total_us(launches: list[Timed]) -> float:
    return 1000 * sum(time_ms for time_ms, _, _ in launches)


def _use(launches: list[Timed], tape: Tape, modules: Modules) -> KernelUse:
    _, kernel, counters = max(launches, key=lambda launch: launch[0])
    function = modules.function_of(kernel).handle
    blocks, threads = math.prod(kernel.dimensions[:3]), math.prod(kernel.dimensions[3:6])
    dynamic_bytes = kernel.dimensions[6]

    def ask(name: str) -> int:
        which = getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return int(call(cuda.cuFuncGetAttribute, which, function))

    fitting = attempt(cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, threads, dynamic_bytes)
    held_threads = (fitting or 0) * (threads + -threads % WARP_THREADS)
    return KernelUse(
        name=torch._C._demangle(kernel.name)[:NAME_CHARACTERS],
        is_own=tape.binaries[kernel.binary].is_own,
        count=len(launches),
        time_us=round(_total_us(launches), 3),
        blocks=blocks,
        threads=threads,
        registers=ask("NUM_REGS"),
        local_bytes=ask("LOCAL_SIZE_BYTES"),
        shared_bytes=ask("SHARED_SIZE_BYTES") + dynamic_bytes,
        occupancy=held_threads / attribute("MAX_THREADS_PER_MULTIPROCESSOR") if fitting else None,
        waves=blocks / (fitting * attribute("MULTIPROCESSOR_COUNT")) if fitting else None,
        counters=counters,
    )
