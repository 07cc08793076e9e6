"""What a call costs on the judge's clock when the entry does nothing."""

import statistics
from typing import NamedTuple

import torch

from kernelcup.judge.exchange import Exchange, Reading

# What ordinary launching may cost before it counts against a score: Triton's autotuner, or a handful of
# small PyTorch operators ahead of the first long kernel. A forged timer gains this much too.
LAUNCH_ALLOWANCE_US = 200.0

SMALL_CALLS = 25
LARGE_CALLS = 9
WARM_UP_CALLS = 2
# Far larger than any L2 cache, and small beside the card's memory.
LARGE_SHARE_OF_MEMORY = 1 / 128


class HandOver(NamedTuple):
    fixed_ns: float = 0.0
    ns_per_input_byte: float = 0.0
    ns_per_output_byte: float = 0.0

    def end_to_end_us(self, reading: Reading) -> float:
        copying_ns = reading.input_bytes * self.ns_per_input_byte
        copying_ns += reading.output_bytes * self.ns_per_output_byte
        return (reading.clock_ns - self.fixed_ns - copying_ns) / 1000


def calibrate(exchange: Exchange) -> HandOver:
    """The worker must not have loaded an entry yet: one could slow these calls, to earn more allowance."""
    large_bytes = int(torch.cuda.mem_get_info()[1] * LARGE_SHARE_OF_MEMORY)
    small_ns, small_staging_ns = _echo(exchange, 1, SMALL_CALLS)
    large_ns, large_staging_ns = _echo(exchange, large_bytes, LARGE_CALLS)
    input_ns = large_staging_ns - small_staging_ns
    return HandOver(small_ns, input_ns / large_bytes, (large_ns - small_ns - input_ns) / large_bytes)


def _echo(exchange: Exchange, nbytes: int, count: int) -> tuple[float, float]:
    data = torch.empty(nbytes, dtype=torch.uint8, device="cuda").random_()
    readings = [exchange.call(data).reading for _ in range(WARM_UP_CALLS + count)][WARM_UP_CALLS:]
    return (
        statistics.median(reading.clock_ns for reading in readings),
        statistics.median(reading.staging_ns for reading in readings),
    )
