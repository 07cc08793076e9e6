"""What the gate finds out about one entry or one task."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from kernelcup.api import Judge
from kernelcup.gate.changes import Change
from kernelcup.gate.shifts import Shift, largest_shifts, shifts_between, with_all_loops
from kernelcup.model.entry import Entry
from kernelcup.model.failure import Cause
from kernelcup.model.options import Options
from kernelcup.model.run import Mode, Run, Verdict
from kernelcup.model.task import Task
from kernelcup.results.compare import Comparison

# On the least steady host that was seen, a quarter of all processes never ran at full speed during a case,
# and the same code read up to 2.1 times slower. Drawn from its loops, 1% of gates of ten cases then fail.
MOST_COMPARISONS = 10
MOST_HOST_FACTOR = 2.5

CheckStatus = Literal["passed", "failed", "unverified", "uncovered", "deleted"]
Gap = Literal["not_timed", "never_ran", "not_judged"]
"""Why a check is unverified. `not_timed` was right. `never_ran` needs what this machine lacks, such as a GPU.
`not_judged` was stopped by a missing sandbox or by a fault of the judge or the task, which nothing excuses.
"""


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
    gap: Gap | None = None

    @classmethod
    def of_removal(cls, path: str) -> "Check":
        return cls(path, "deleted", "by this change")

    def is_in_the_way(self, allow_unverified: bool) -> bool:
        return self.gap == "not_judged" or (self.gap is not None and not allow_unverified)


class Gatekeeper:
    def __init__(self, judge: Judge, options: Options, threshold: float) -> None:
        self._judge, self._threshold = judge, threshold
        self._options = replace(options, mode=Mode.BENCHMARK)

    def task(self, path: str, task: Task, label: str) -> Check:
        soundness = self._judge.check_task(task, self._options)
        if failure := soundness.failure:
            gap = None if failure.verdict is Verdict.TASK_ERROR else _gap(failure.verdict, failure.cause)
            status: CheckStatus = "unverified" if gap else "failed"
            return Check(path, status, f"{label}: {failure.verdict}", str(failure), gap=gap)
        if flaws := "\n".join(map(str, soundness.flaws)):
            return Check(path, "failed", f"{label}: not sound", flaws)
        return Check(path, "passed", f"{label}: sound")

    def entry(self, change: Change, task: Task, changed_task: Task | None) -> Check:
        """`task` is the base's. The change's own version of it can only add to the demands."""
        if not isinstance(change.new, Entry):
            return Check(change.path, "failed", "unreadable", str(change.new))
        # Loops time the whole call precisely. Without a baseline, none of their times reaches its cache.
        check = self._tested_and_timed(change, change.new, replace(task, times_loops=True, baseline=None))
        if change.is_dropped and check.run and check.run.cause == Cause.NO_ENTRY_POINT:
            return Check.of_removal(change.path)
        if changed_task and check.status != "failed":
            run = self._judge.run(change.new, replace(self._options, mode=Mode.TEST), task=changed_task)
            if run.verdict is not Verdict.ACCEPTED:
                return _not_accepted(change.path, run, " under the changed task")
        renamed = f" (was {change.old_path})" if change.old_path not in (None, change.path) else ""
        return replace(check, summary=check.summary + renamed)

    def _tested_and_timed(self, change: Change, new: Entry, task: Task) -> Check:
        if not task.judges_every_case:
            return self._against_earlier(change, new, task)
        # A function's trials run apart, since the largest of them leaves no room for two revisions.
        tested = self._judge.run(new, replace(self._options, mode=Mode.TEST), task=task)
        if tested.verdict is not Verdict.ACCEPTED:
            return _not_accepted(change.path, tested)
        check = self._against_earlier(change, new, replace(task, tests=[]))
        assert check.run
        left_out = [note for note in tested.notes if note not in check.run.notes]
        launched = tuple(sorted({*tested.launched, *check.run.launched}))
        run = replace(check.run, tests=tested.tests, launched=launched, notes=(*check.run.notes, *left_out))
        return replace(check, run=run, details="\n".join([check.details, *left_out]).strip())

    def _against_earlier(self, change: Change, new: Entry, task: Task) -> Check:
        if not isinstance(change.old, Entry) or change.old.digest == new.digest:
            run = self._judge.run(new, self._options, task=task)
            reason = "the same code" if isinstance(change.old, Entry) else "a new entry"
            return _alone(change.path, run, reason)
        comparison, shifts, worse = self._compare(change.old, new, task)
        run = comparison.new
        if comparison.old.verdict is not Verdict.ACCEPTED:
            reason = f"not compared, as its earlier revision was {comparison.old.verdict}"
            return _alone(change.path, run, reason, is_verified=comparison.old.verdict.is_judgement)
        if comparison.ratio is None and not (worse and run.verdict is Verdict.ACCEPTED):
            return _alone(change.path, run, "not compared", is_verified=not run.benchmarks)
        overall = (
            f"{comparison.outcome}: {comparison.ratio:.3f} of its earlier time"
            if comparison.ratio
            else "not timed"
        )
        # The summary has the largest shift of each measure, and the details have every case's.
        largest = [shift for shift in largest_shifts(shifts) if shift.case or shift.measure != "time"]
        details = [*(str(shift) for shift in shifts if shift.case), *run.notes]
        return Check(
            change.path,
            "failed" if worse else "passed",
            "; ".join([overall, *map(str, largest)]),
            "\n".join(details),
            run,
            comparison.ratio,
            next((shift.ratio for shift in largest if shift.measure == "end to end"), None),
        )

    def _is_worse(self, shift: Shift, entry: Entry) -> bool:
        """A contest's entry may trade memory for speed, since only a library's users pay for it."""
        return shift.ratio > 1 + self._threshold and (shift.measure != "peak memory" or bool(entry.module))

    def _compare(self, old: Entry, new: Entry, task: Task) -> tuple[Comparison, list[Shift], list[Shift]]:
        """Gives the last comparison, what has changed, and which of that fails the gate.

        One pair of processes may be unlucky, so a change for the worse must show again in fresh ones.
        """
        ranking_by = None if task.judges_every_case else task.ranking_by
        olds, news, suspects = [], [], set()
        for attempt in range(1, MOST_COMPARISONS + 1):
            comparison = self._judge.compare(old, new, self._options, task=task)
            olds.append(comparison.old)
            news.append(comparison.new)
            shifts = list(shifts_between(with_all_loops(olds), with_all_loops(news), ranking_by))
            worse = [s for s in shifts if self._is_worse(s, new) and (s.measure, s.case) in suspects]
            suspects |= {(shift.measure, shift.case) for shift in shifts if self._is_worse(shift, new)}
            if not (attempt == 1 and suspects) and not self._may_be_the_hosts_doing(shifts):
                break
        return comparison, shifts, worse

    def _may_be_the_hosts_doing(self, shifts: list[Shift]) -> bool:
        """Whether a whole call has changed, in either direction, while its kernels have not changed so."""
        large = [shift for shift in shifts if shift.factor > 1 + self._threshold]
        by_kernels = {(shift.case, shift.ratio > 1) for shift in large if shift.measure == "time"}
        doubtful = (s for s in large if s.measure == "end to end" and s.factor < MOST_HOST_FACTOR)
        return any((shift.case, shift.ratio > 1) not in by_kernels for shift in doubtful)


def _alone(path: str, run: Run, reason: str, is_verified: bool = True) -> Check:
    if run.verdict is not Verdict.ACCEPTED:
        return _not_accepted(path, run)
    if run.benchmarks and run.score_us is None:
        reason, is_verified = "not timed", False
    check = Check(path, "passed", f"accepted, {reason}", "\n".join(run.notes), run)
    return check if is_verified else replace(check, status="unverified", gap="not_timed")


def _not_accepted(path: str, run: Run, where: str = "") -> Check:
    check = Check(path, "failed", f"{run.verdict}{where}", run.message, run)
    if run.verdict.is_judgement:
        return check
    return replace(check, status="unverified", gap=_gap(run.verdict, run.cause))


def _gap(verdict: Verdict, cause: str | None) -> Gap:
    return "never_ran" if verdict is Verdict.UNSUPPORTED and cause != Cause.NO_SANDBOX else "not_judged"
