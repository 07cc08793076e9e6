"""What clearly changed between two runs: the kernels' time, the whole call's time, or the peak memory."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from kernelcup.model.run import CaseResult, Run
from kernelcup.model.statistics import Estimate, median_estimate, score_estimate
from kernelcup.model.task import RankingBy, describe_params
from kernelcup.results.compare import compare_runs

Measure = Literal["time", "end to end", "peak memory"]

DEFAULT_THRESHOLD = 0.03
# A few more small buffers, each rounded up by the allocator, are no rise in memory worth a failure.
LEAST_MEMORY_BYTES = 64 << 10


class Shift(NamedTuple):
    measure: Measure
    case: str
    """The case's parameters, or nothing for the score over all cases."""
    ratio: float
    """The new value over the old."""

    @property
    def factor(self) -> float:
        """The size of the shift, in whichever direction."""
        return max(self.ratio, 1 / self.ratio)

    def __str__(self) -> str:
        words = ("lower", "higher") if self.measure == "peak memory" else ("faster", "slower")
        measure = "" if self.measure == "time" else f"{self.measure} "
        return f"{measure}{words[self.ratio > 1]}: {self.ratio:.2f}{self.case and f' with {self.case}'}"


def shifts_between(old: Run, new: Run, ranking_by: RankingBy | None = None) -> Iterator[Shift]:
    """With `ranking_by`, times count only by their score, since such a task lets cases be traded off."""
    pairs: dict[Measure, list[Run]] = {"time": [old, new]}
    cases = old.benchmarks + new.benchmarks
    if (
        old.score_us
        and new.score_us
        and all(case.end_to_end_us and case.end_to_end_samples_us for case in cases)
    ):
        pairs["end to end"] = [_by_whole_calls(run, ranking_by or "geom") for run in (old, new)]
    for measure, runs in pairs.items():
        overall = compare_runs(*runs)
        by_case = [(describe_params(case.params), case) for case in overall.cases]
        for case, found in [("", overall)] if ranking_by else by_case:
            if found.ratio and found.outcome in ("faster", "slower"):
                yield Shift(measure, case, found.ratio)
    for before, after in zip(old.benchmarks, new.benchmarks, strict=False):
        was, now = before.peak_memory_bytes, after.peak_memory_bytes
        if (
            before.params == after.params
            and was is not None
            and now is not None
            and abs(now - was) > LEAST_MEMORY_BYTES
        ):
            yield Shift(
                "peak memory",
                describe_params(after.params),
                max(now, LEAST_MEMORY_BYTES) / max(was, LEAST_MEMORY_BYTES),
            )


def largest_shifts(shifts: Iterable[Shift]) -> list[Shift]:
    """Keeps one shift of each measure: the worst, or if none is for the worse, the best."""
    ordered = sorted(shifts, key=lambda shift: (shift.ratio > 1, shift.factor))
    return sorted(
        {shift.measure: shift for shift in ordered}.values(),
        key=lambda shift: get_args(Measure).index(shift.measure),
    )


def _by_whole_calls(run: Run, ranking_by: RankingBy) -> Run:
    """Rewrites the run as if the judge's clock had scored it, so that the host's share counts too."""
    times = [_whole_call(case) for case in run.benchmarks]
    total = score_estimate(times, ranking_by)
    cases = zip(run.benchmarks, times, strict=True)
    return replace(
        run,
        score_us=total.value,
        uncertainty_us=total.high - total.value,
        benchmarks=tuple(replace(case, time_us=time.value, interval_us=time[1:]) for case, time in cases),
        environment=replace(run.environment, timing_method="clock"),
    )


def _whole_call(case: CaseResult) -> Estimate:
    assert case.end_to_end_us
    return median_estimate(case.end_to_end_samples_us)._replace(value=case.end_to_end_us)
