"""Each function's history by commit, from the runs that `gate --all` saved."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from kernelcup.gate.shifts import DEFAULT_THRESHOLD, largest_shifts, shifts_between
from kernelcup.model.python import parse_iso_time
from kernelcup.model.run import Run, Verdict
from kernelcup.model.statistics import score
from kernelcup.report import text
from kernelcup.report.charts import LogAxis, Mark

SHOWN_COMMITS = 50


class CommitRow(NamedTuple):
    run: Run
    changes: list[str]
    """What is clearly different from the commit before."""
    is_worse: bool

    @property
    def commit(self) -> str:
        name, dash, dirty = (self.run.commit or "").partition("-")
        return name[: text.SHORT_ID] + dash + dirty

    @property
    def whole_call_us(self) -> float | None:
        times_us = [case.end_to_end_us for case in self.run.benchmarks if case.end_to_end_us]
        return score(times_us, "geom") if times_us and self.run.score_us else None

    @property
    def peak_memory(self) -> str:
        peaks = [case.peak_memory_bytes for case in self.run.benchmarks if case.peak_memory_bytes is not None]
        return text.memory(max(peaks, default=None))


class FunctionHistory(NamedTuple):
    """The commits of one function on one task and one model of device, oldest first."""

    rows: list[CommitRow]
    older_commits: int
    marks: list[Mark]
    ticks: list[tuple[float, str]]


def histories(runs: Iterable[Run]) -> list[FunctionHistory]:
    """A commit that was judged twice is shown by its later run."""
    by_function: defaultdict[tuple[str, ...], dict[str | None, Run]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: run.created):
        by_function[run.name, run.task, run.environment.device][run.commit] = run
    return [_history(sorted(by_function[key].values(), key=_committed)) for key in sorted(by_function)]


def _committed(run: Run) -> float:
    """Gives the commit's own time if it is known, since an old commit may be judged after newer ones."""
    try:
        return parse_iso_time(run.metadata["committed"]).timestamp()
    except (LookupError, TypeError, ValueError):
        return parse_iso_time(run.created).timestamp()


def _history(runs: list[Run]) -> FunctionHistory:
    rows = [_row(runs[number], runs[:number]) for number in range(len(runs))[-SHOWN_COMMITS:]]
    scores_us = [row.run.score_us for row in rows if row.run.score_us]
    if len(scores_us) < 2:
        return FunctionHistory(rows, len(runs) - len(rows), [], [])
    axis = LogAxis(scores_us)
    marks = [
        Mark(
            round(2 + 96 * number / (len(rows) - 1), 2),
            round(100 - axis.place(row.run.score_us), 2),
            "; ".join([f"{row.commit}: {text.duration(row.run.score_us)}", *row.changes]),
            series=int(bool(row.changes)),
        )
        for number, row in enumerate(rows)
        if row.run.score_us
    ]
    ticks = [(100 - place, label) for place, label in axis.ticks]
    return FunctionHistory(rows, len(runs) - len(rows), marks, ticks)


def _row(run: Run, earlier: list[Run]) -> CommitRow:
    changes, is_worse = [], False
    if earlier and earlier[-1].verdict is not run.verdict:
        changes.append(f"was {earlier[-1].verdict}")
        is_worse = run.verdict is not Verdict.ACCEPTED
    # A commit that mends a function is compared with the last one in which it worked.
    timed = next((other for other in reversed(earlier) if other.score_us), None)
    if timed and run.score_us and [c.params for c in timed.benchmarks] != [c.params for c in run.benchmarks]:
        changes.append("the cases changed, so times are not compared")
    elif timed:
        # A reference that imports the library has a new version at nearly every commit.
        found = shifts_between(replace(timed, task_version=run.task_version), run)
        shifts = [shift for shift in found if shift.factor > 1 + DEFAULT_THRESHOLD]
        changes += map(str, largest_shifts(shifts))
        changes += ["the task changed too"] if shifts and timed.task_version != run.task_version else []
        is_worse |= any(shift.ratio > 1 for shift in shifts)
    return CommitRow(run, changes, is_worse)
