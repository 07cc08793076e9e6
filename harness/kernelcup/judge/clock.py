"""Times a whole call on the judge's own clock: the only timer without a GPU, and the last resort with one."""

import statistics
import time
from typing import NamedTuple

import torch

from kernelcup.judge.transfer import Transfer, copied_bytes
from kernelcup.protocol import calls
from kernelcup.protocol.jobs import Overhead

SMALL_CALLS = 20
LARGE_CALLS = 5
WARM_UP_CALLS = 2
# This is far larger than any L2 cache, and small beside the card's memory.
LARGE_SHARE_OF_CARD = 1 / 128


class ClockedCall(NamedTuple):
    prepared: calls.Prepare
    returned: calls.Returned
    clock_ns: int
    """Whatever the worker did with the inputs, it did within this time."""
    input_bytes: int
    output_bytes: int


def clocked_call(
    transfer: Transfer,
    data: object,
    style: calls.Style = "plain",
    starts_case: bool = False,
    zone_byte: int | None = None,
) -> tuple[ClockedCall, object]:
    """Also returns the call's output, which is valid until the next call."""
    prepared = transfer.stage(data, style, starts_case, zone_byte)
    started_ns = time.perf_counter_ns()
    transfer.deliver(prepared)
    returned = transfer.fetch()
    clock_ns = time.perf_counter_ns() - started_ns
    transfer.check_input_zones(prepared)
    output = transfer.unpack(returned)
    return ClockedCall(
        prepared, returned, clock_ns, *copied_bytes(prepared.arguments.layout, returned.layout)
    ), output


def whole_call_us(call: ClockedCall, peak_bytes_per_s: float) -> float:
    """Leaves out the judge's own copies, which read and write each byte, at a rate that they cannot beat.

    An entry could shorten any other part of the overhead, and would gain by that if it were subtracted.
    """
    return call.clock_ns / 1000 - 1e6 * 2 * (call.input_bytes + call.output_bytes) / peak_bytes_per_s


def measure_overhead(transfer: Transfer) -> Overhead:
    """What a call costs when the entry does nothing. The worker must not have loaded an entry yet."""
    large_bytes = int(LARGE_SHARE_OF_CARD * torch.cuda.mem_get_info()[1])
    usual_ns = _echo_ns(transfer, 1, 1, SMALL_CALLS)
    input_ns = _echo_ns(transfer, large_bytes, 1, LARGE_CALLS)
    both_ns = _echo_ns(transfer, large_bytes, large_bytes, LARGE_CALLS)
    transfer.shrink()
    return Overhead(usual_ns, (input_ns - usual_ns) / large_bytes, (both_ns - input_ns) / large_bytes)


def end_to_end_us(call: ClockedCall, overhead: Overhead) -> float:
    copying_ns = (
        call.input_bytes * overhead.ns_per_input_byte + call.output_bytes * overhead.ns_per_output_byte
    )
    return (call.clock_ns - overhead.usual_ns - copying_ns) / 1000


def _echo_ns(transfer: Transfer, input_bytes: int, output_bytes: int, count: int) -> float:
    data = torch.empty(input_bytes, dtype=torch.uint8, device="cuda"), output_bytes
    times_ns = [clocked_call(transfer, data)[0].clock_ns for _ in range(WARM_UP_CALLS + count)]
    return statistics.median(times_ns[WARM_UP_CALLS:])
