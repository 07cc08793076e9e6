"""What the gate finds out about one entry or one task."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from kernelcup.api import Judge
from kernelcup.gate.changes import Change
from kernelcup.model.entry import Entry
from kernelcup.model.failure import Cause
from kernelcup.model.options import Options
from kernelcup.model.run import Mode, Run, Verdict
from kernelcup.model.statistics import Estimate, median_estimate, score_estimate
from kernelcup.model.task import RankingBy, Task
from kernelcup.results.compare import Comparison, compare_runs

CheckStatus = Literal["passed", "failed", "unverified", "deleted"]


class Check(Struct, frozen=True):
    path: str
    status: CheckStatus
    summary: str
    details: str = ""
    run: Run | None = None
    ratio: float | None = None
    """The new revision's time over the old one's."""
    end_to_end_ratio: float | None = None
    """The same ratio for the whole call, with the host's share. It is given where it has clearly changed."""


class Gatekeeper:
    def __init__(self, judge: Judge, options: Options, threshold: float) -> None:
        self._judge, self._threshold = judge, threshold
        self._options = replace(options, mode=Mode.BENCHMARK)

    def task(self, path: str, task: Task, label: str) -> Check:
        soundness = self._judge.check_task(task, self._options)
        if failure := soundness.failure:
            status: CheckStatus = "failed" if failure.verdict is Verdict.TASK_ERROR else "unverified"
            return Check(path, status, f"{label}: {failure.verdict}", str(failure))
        if flaws := "\n".join(map(str, soundness.flaws)):
            return Check(path, "failed", f"{label}: not sound", flaws)
        return Check(path, "passed", f"{label}: sound")

    def entry(self, change: Change, task: Task, changed_task: Task | None) -> Check:
        """`task` is the base's. The change's own version of it can only add to the demands."""
        if change.new is None:
            return Check(change.path, "deleted", "deleted")
        if isinstance(change.new, str):
            return Check(change.path, "failed", "unreadable", change.new)
        check = self._against_earlier(change, change.new, task)
        if change.is_dropped and check.run and check.run.cause == Cause.NO_ENTRY_POINT:
            return Check(change.path, "deleted", "its function is gone")
        if changed_task and check.status != "failed":
            run = self._judge.run(change.new, replace(self._options, mode=Mode.TEST), task=changed_task)
            if run.verdict is not Verdict.ACCEPTED:
                return _not_accepted(change.path, run, " under the changed task")
        renamed = f" (was {change.old_path})" if change.old_path not in (None, change.path) else ""
        return replace(check, summary=check.summary + renamed)

    def _against_earlier(self, change: Change, new: Entry, task: Task) -> Check:
        if not isinstance(change.old, Entry) or change.old.digest == new.digest:
            run = self._judge.run(new, self._options, task=task)
            return _alone(
                change.path, run, "the same code" if isinstance(change.old, Entry) else "a new entry"
            )
        comparison = self._judge.compare(change.old, new, self._options, task=task)
        # A slowdown must show again in fresh processes: an unlucky pair of them is noise too.
        if self._is_regression(comparison):
            comparison = self._judge.compare(change.old, new, self._options, task=task)
        run = comparison.new
        if comparison.old.verdict is not Verdict.ACCEPTED:
            reason = f"not compared, as its earlier revision was {comparison.old.verdict}"
            return _alone(change.path, run, reason, is_verified=comparison.old.verdict.is_judgement)
        if comparison.ratio is None:
            return _alone(change.path, run, "not compared", is_verified=not run.benchmarks)
        status: CheckStatus = "failed" if self._is_regression(comparison) else "passed"
        summary = f"{comparison.outcome}: {comparison.ratio:.3f} of its earlier time"
        details = "\n".join(run.notes)
        check = Check(change.path, status, summary, details, run=run, ratio=comparison.ratio)
        whole = compare_end_to_end(comparison, task.ranking_by)
        if whole.outcome not in ("faster", "slower"):
            return check
        summary += f"; end to end {whole.outcome}: {whole.ratio:.2f}"
        return replace(check, summary=summary, end_to_end_ratio=whole.ratio)

    def _is_regression(self, comparison: Comparison) -> bool:
        return comparison.outcome == "slower" and (comparison.ratio or 0.0) > 1 + self._threshold


def _alone(path: str, run: Run, reason: str, is_verified: bool = True) -> Check:
    if run.verdict is not Verdict.ACCEPTED:
        return _not_accepted(path, run)
    if run.benchmarks and run.score_us is None:
        reason, is_verified = "not timed", False
    status: CheckStatus = "passed" if is_verified else "unverified"
    return Check(path, status, f"accepted, {reason}", "\n".join(run.notes), run=run)


def _not_accepted(path: str, run: Run, where: str = "") -> Check:
    status: CheckStatus = "failed" if run.verdict.is_judgement else "unverified"
    return Check(path, status, f"{run.verdict}{where}", run.message, run=run)


def compare_end_to_end(comparison: Comparison, ranking_by: RankingBy) -> Comparison:
    return compare_runs(*(_end_to_end(run, ranking_by) for run in (comparison.old, comparison.new)))


def _end_to_end(run: Run, ranking_by: RankingBy) -> Run:
    """Rewrites the run as if the judge's clock had scored it, so that the host's share counts too."""
    times = [
        median_estimate(case.end_to_end_samples_us)._replace(value=case.end_to_end_us)
        for case in run.benchmarks
        if case.end_to_end_us and case.end_to_end_samples_us
    ]
    total: Estimate | None = score_estimate(times, ranking_by) if len(times) == len(run.benchmarks) else None
    return replace(
        run,
        score_us=total and total.value,
        uncertainty_us=total and total.high - total.value,
        benchmarks=(),
        environment=replace(run.environment, timing_method="clock"),
    )
