"""Is one entry faster than another?"""

import math
from typing import Literal

from msgspec import Struct

from kernelcup.model.run import CaseResult, Run
from kernelcup.model.statistics import Estimate, lasting_error_us
from kernelcup.model.task import Params

Conclusion = Literal["faster", "slower", "same", "inconclusive"]

# "The same" is a claim too: it takes an interval no wider than this many times the best that can be had.
WIDEST_SAME = 2.5
# However poor the best is, it must also rule out a change of this factor.
LEAST_CHANGE = 1.1


class Ratio(Struct, frozen=True, kw_only=True):
    outcome: Conclusion = "inconclusive"
    ratio: float | None = None
    """The new time over the old."""
    interval: tuple[float, float] | None = None


class CaseRatio(Ratio, frozen=True, kw_only=True):
    params: Params
    old_us: float
    new_us: float


class Comparison(Ratio, frozen=True, kw_only=True):
    cases: list[CaseRatio] = []
    old: Run
    new: Run


def compare_runs(old: Run, new: Run) -> Comparison:
    """Times from different boards are not compared."""
    boards = {(run.environment.device, run.environment.timing_method, run.task_version) for run in (old, new)}
    if len(boards) > 1 or old.overrides != new.overrides or not (old.score_us and new.score_us):
        return Comparison(old=old, new=new)
    if [case.params for case in old.benchmarks] != [case.params for case in new.benchmarks]:
        return Comparison(old=old, new=new)

    def method_of(*cases: CaseResult) -> str:
        """A case that could not be replayed is as unsteady as the clock."""
        return "clock" if any(case.bounded for case in cases) else new.environment.timing_method or "clock"

    cases = []
    for before, after in zip(old.benchmarks, new.benchmarks, strict=True):
        old_time, new_time = _time(before), _time(after)
        outcome, ratio, interval = _judge_ratio(old_time, new_time, method_of(before, after))
        times = {"old_us": old_time.value, "new_us": new_time.value}
        cases.append(CaseRatio(outcome=outcome, ratio=ratio, interval=interval, params=after.params, **times))
    outcome, ratio, interval = _judge_ratio(
        _score(old), _score(new), method_of(*old.benchmarks, *new.benchmarks)
    )
    return Comparison(outcome=outcome, ratio=ratio, interval=interval, cases=cases, old=old, new=new)


def _time(case: CaseResult) -> Estimate:
    assert case.time_us
    return Estimate(case.time_us, *(case.interval_us or (case.time_us, case.time_us)))


def _score(run: Run) -> Estimate:
    assert run.score_us
    error_us = run.uncertainty_us or 0.0
    return Estimate(run.score_us, run.score_us - error_us, run.score_us + error_us)


def _judge_ratio(old: Estimate, new: Estimate, method: str) -> tuple[Conclusion, float, tuple[float, float]]:
    sampling = math.hypot(old.relative_error, new.relative_error)
    lasting = lasting_error_us(old.value, method) / old.value
    ratio, widening = new.value / old.value, 1 + sampling + lasting
    low, high = ratio / widening, ratio * widening
    if low > 1 or high < 1:
        return "slower" if low > 1 else "faster", ratio, (low, high)
    is_narrow = sampling + lasting <= WIDEST_SAME * lasting and max(high, 1 / low) <= LEAST_CHANGE
    return "same" if is_narrow else "inconclusive", ratio, (low, high)
