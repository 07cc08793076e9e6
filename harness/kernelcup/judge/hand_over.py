"""What a call costs on the judge's clock when the entry does next to nothing."""

import statistics
from typing import NamedTuple

import torch

from kernelcup.judge.exchange import Exchange, Reading
from kernelcup.protocol.calls import Style

# How far a score may lie below the quickest call on the judge's clock. It covers that clock's noise, which
# passes 100 µs on a slow host, and the return from an entry that synchronises. A forged timer gains this
# much, and about 80 µs more by cutting the hand-over short; together they must stay within 300 µs.
ALLOWANCE_US = 200.0

SMALL_CALLS = 20
LARGE_CALLS = 7
WARM_UP_CALLS = 3
# Far larger than any L2 cache, and small beside the card's memory.
LARGE_SHARE_OF_MEMORY = 1 / 128


class HandOver(NamedTuple):
    usual_ns: float
    least_ns: float
    ns_per_input_byte: float
    ns_per_output_byte: float

    def end_to_end_us(self, reading: Reading) -> float:
        return (reading.clock_ns - self.usual_ns - self._copying_ns(reading)) / 1000

    def ceiling_us(self, reading: Reading) -> float:
        """The most that the entry's work can have taken."""
        return (reading.clock_ns - self.least_ns - self._copying_ns(reading)) / 1000

    def _copying_ns(self, reading: Reading) -> float:
        return reading.input_bytes * self.ns_per_input_byte + reading.output_bytes * self.ns_per_output_byte


def calibrate(exchange: Exchange) -> HandOver:
    """The worker must not have loaded an entry yet: one could slow these calls, to earn more allowance."""
    large_bytes = int(torch.cuda.mem_get_info()[1] * LARGE_SHARE_OF_MEMORY)
    ahead = _echo(exchange, 1, "ahead", SMALL_CALLS)
    small = _echo(exchange, 1, "plain", SMALL_CALLS)
    large = _echo(exchange, large_bytes, "plain", LARGE_CALLS)
    input_ns = min(call.staging_ns for call in large) - min(call.staging_ns for call in small)
    both_ns = min(call.clock_ns for call in large) - min(call.clock_ns for call in small)
    return HandOver(
        usual_ns=statistics.median(call.clock_ns for call in small),
        least_ns=min(call.clock_ns for call in ahead + small),
        ns_per_input_byte=input_ns / large_bytes,
        ns_per_output_byte=(both_ns - input_ns) / large_bytes,
    )


def _echo(exchange: Exchange, nbytes: int, style: Style, count: int) -> list[Reading]:
    data = torch.empty(nbytes, dtype=torch.uint8, device="cuda").random_()
    return [exchange.call(data, style).reading for _ in range(WARM_UP_CALLS + count)][WARM_UP_CALLS:]
