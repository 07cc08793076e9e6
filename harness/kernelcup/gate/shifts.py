"""What clearly changed between two runs: the kernels' time, the whole call's time, or the peak memory."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from kernelcup.model.run import CaseResult, Run
from kernelcup.model.statistics import score
from kernelcup.model.task import RankingBy, describe_params
from kernelcup.results.compare import Comparison, compare_runs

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
    cases = old.benchmarks + new.benchmarks
    comparisons: dict[Measure, Comparison] = {"time": compare_runs(old, new)}
    if (
        old.score_us
        and new.score_us
        and all(case.end_to_end_us and case.end_to_end_samples_us for case in cases)
    ):
        whole_calls = (_by_whole_calls(run, ranking_by or "geom") for run in (old, new))
        comparisons["end to end"] = compare_runs(*whole_calls)
    # The time of such a case is that of its whole call, and says nothing about its kernels.
    clocked = [case.params for case in cases if case.proof == "clock"]
    for measure, overall in comparisons.items():
        counted = (case for case in overall.cases if measure != "time" or case.params not in clocked)
        for case, found in (
            [("", overall)] if ranking_by else [(describe_params(c.params), c) for c in counted]
        ):
            if found.ratio and found.outcome in ("faster", "slower"):
                yield Shift(measure, case, found.ratio)
    yield from _memory_shifts(old, new)


def _memory_shifts(old: Run, new: Run) -> Iterator[Shift]:
    for before, after in zip(old.benchmarks, new.benchmarks, strict=False):
        was, now = before.peak_memory_bytes, after.peak_memory_bytes
        if before.params != after.params or was is None or now is None:
            continue
        if abs(now - was) > LEAST_MEMORY_BYTES:
            ratio = max(now, LEAST_MEMORY_BYTES) / max(was, LEAST_MEMORY_BYTES)
            yield Shift("peak memory", describe_params(after.params), ratio)


def largest_shifts(shifts: Iterable[Shift]) -> list[Shift]:
    """Keeps one shift of each measure: the worst, or if none is for the worse, the best."""
    ordered = sorted(shifts, key=lambda shift: (shift.ratio > 1, shift.factor))
    return sorted(
        {shift.measure: shift for shift in ordered}.values(),
        key=lambda shift: get_args(Measure).index(shift.measure),
    )


def with_all_loops(runs: Sequence[Run]) -> Run:
    """The last of one revision's runs, with the loops of whole calls that any of them has timed."""
    cases = [case for run in runs for case in run.benchmarks]

    def pooled(case: CaseResult) -> CaseResult:
        loops_us = (other.end_to_end_samples_us for other in cases if other.params == case.params)
        return replace(case, end_to_end_samples_us=sum(loops_us, ()))

    return replace(runs[-1], benchmarks=tuple(map(pooled, runs[-1].benchmarks)))


def _by_whole_calls(run: Run, ranking_by: RankingBy) -> Run:
    """Rewrites the run as if the judge's clock had scored it, so that the host's share counts too.

    The quickest loop counts. On a shared host a core can be 1.6 times slower for longer than a case takes,
    which moves a median, whereas nothing makes a loop quicker than its code is.
    """
    cases = [replace(c, time_us=min(c.end_to_end_samples_us), interval_us=None) for c in run.benchmarks]
    return replace(
        run,
        score_us=score([case.time_us or 0.0 for case in cases], ranking_by),
        uncertainty_us=None,
        benchmarks=tuple(cases),
        environment=replace(run.environment, timing_method="clock"),
    )
