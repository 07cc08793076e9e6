"""Medians with their intervals, and scores made of them."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from kernelcup.model.task import RankingBy

# The GPU's timer has this step from Hopper on. Before that, the replayer reads between its coarser ticks.
TICK_US = 0.032
# How far the same code's time may differ between two processes, which one process's samples cannot show:
# each has its own addresses, and on a CPU its own core. By timing method.
PROCESS_SPREAD = {"replay": 0.005, "cupti": 0.005, "events": 0.01, "clock": 0.1}
# A case gets at least this many, unless its calls are very slow.
USUAL_SAMPLES = 10


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def relative_error(self) -> float:
        return (self.high - self.low) / 2 / self.value


def lasting_error_us(time_us: float, timing_method: str) -> float:
    """The error that more samples do not shrink: it stays with the process and the timer."""
    return PROCESS_SPREAD[timing_method] * time_us + TICK_US


def median_estimate(samples: Sequence[float]) -> Estimate:
    """The median with a 95% interval that assumes nothing about the distribution.

    The number of samples below the true median is Binomial(n, 1/2), so the interval drops from each end
    as many as leave at most 2.5% of that distribution outside. Under six samples it is their range.
    """
    ordered, count = sorted(samples), len(samples)
    dropped, outside = 0, 1 + count
    while 40 * outside <= 2**count:
        dropped += 1
        outside += math.comb(count, dropped + 1)
    return Estimate(statistics.median(ordered), ordered[dropped], ordered[-1 - dropped])


def score(times: Sequence[float], ranking_by: RankingBy) -> float:
    if ranking_by == "last":
        return times[-1]
    return statistics.fmean(times) if ranking_by == "mean" else statistics.geometric_mean(times)


def score_estimate(cases: Sequence[Estimate], ranking_by: RankingBy) -> Estimate:
    """Cases are sampled independently, so their errors add in quadrature."""
    value = score([case.value for case in cases], ranking_by)
    if ranking_by == "last":
        error = value * cases[-1].relative_error
    else:
        scales = [case.value if ranking_by == "mean" else value for case in cases]
        errors = [scale * case.relative_error for scale, case in zip(scales, cases, strict=True)]
        error = math.hypot(*errors) / len(cases)
    return Estimate(value, value - error, value + error)


def pass_at_k(counts: Sequence[tuple[int, int]], largest_k: int = 100) -> dict[int, float]:
    """The chance that one of k entries drawn from a task's is correct, as a mean over the tasks.

    `counts` has each task's entries, and how many are correct. A draw fails if it takes only wrong ones.
    """
    return {
        k: statistics.fmean(1 - math.comb(count - right, k) / math.comb(count, k) for count, right in counts)
        for k in range(1, min(min((count for count, _ in counts), default=0), largest_k) + 1)
    }
