"""What a call costs on the judge's clock when the entry does next to nothing."""

import statistics
from typing import NamedTuple

import torch

from kernelcup.judge.exchange import Exchange, Reading
from kernelcup.protocol.calls import Style
from kernelcup.tensors.seat import portion_bytes

# How far a score may lie below the quickest call on the judge's clock. That clock's noise needs a third of
# it; an entry that ends by synchronising cannot queue its hand-over ahead, and needs nearly all. A forged
# timer gains this much, and about 80 µs more by cutting the hand-over short: within 300 µs together.
ALLOWANCE_US = 200.0

SMALL_CALLS = 20
LARGE_CALLS = 7
WARM_UP_CALLS = 3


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
    large_bytes = portion_bytes()
    ahead = _echo_ns(exchange, 1, 1, "ahead", SMALL_CALLS)
    plain = _echo_ns(exchange, 1, 1, "plain", SMALL_CALLS)
    least_ns = min(ahead + plain)
    # Launched ahead, since a long copy would hide the host's launches, and so seem cheaper than it is.
    input_ns = min(_echo_ns(exchange, large_bytes, 1, "ahead", LARGE_CALLS))
    both_ns = min(_echo_ns(exchange, large_bytes, large_bytes, "ahead", LARGE_CALLS))
    return HandOver(
        usual_ns=statistics.median(plain),
        least_ns=least_ns,
        ns_per_input_byte=(input_ns - least_ns) / large_bytes,
        ns_per_output_byte=(both_ns - input_ns) / large_bytes,
    )


def _echo_ns(exchange: Exchange, input_bytes: int, output_bytes: int, style: Style, count: int) -> list[int]:
    data = torch.empty(input_bytes, dtype=torch.uint8, device="cuda").random_(), output_bytes
    return [exchange.call(data, style).reading.clock_ns for _ in range(WARM_UP_CALLS + count)][WARM_UP_CALLS:]
