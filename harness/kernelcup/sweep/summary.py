"""What a sweep amounts to, in memory that grows with its tasks and not with its entries."""

import contextlib
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelcup.formats.catalog import task_names
from kernelcup.formats.kernelbench.summary import Level, LevelCounts
from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause
from kernelcup.model.run import Run, Verdict
from kernelcup.model.submission import now

FAST_P_SPEEDUPS = (0.0, 0.5, 1.0, 1.5, 2.0)
MOST_ERROR_KINDS = 1000
MOST_DIFFERENCES = 10_000

# A number also counts between underscores, as in `sample_3_kernel.py`.
_NUMBER = re.compile(r"(?<![A-Za-z\d])\d[\d,.]*(e[-+]\d+)?")


class Difference(NamedTuple):
    """An entry on which the verdict is not the one that its format's own rule gives."""

    run: str
    name: str
    task: str
    verdict: Verdict
    as_published: bool
    why: str


class TaskCounts:
    def __init__(self) -> None:
        self.version = ""
        """The version is empty for a task that was not found."""
        self.verdicts: Counter[Verdict] = Counter()
        self.errors: Counter[str] = Counter()
        self.fast: Counter[float] = Counter()
        self.fast_as_published: Counter[float] = Counter()
        self.is_constant = False

    def add(self, run: Run) -> None:
        self.version = run.task_version
        self.verdicts[run.verdict] += 1
        self.is_constant |= run.cause == Cause.CONSTANT_ANSWER
        if run.as_published:
            self.fast_as_published.update(
                p for p in FAST_P_SPEEDUPS if (run.speedup_as_published or 0.0) >= p
            )
        if run.verdict is Verdict.ACCEPTED:
            self.fast.update(p for p in FAST_P_SPEEDUPS if (run.speedup or 0.0) >= p)
            return
        # Errors that differ only in their numbers are counted as one kind.
        kind = f"{run.verdict}: {_NUMBER.sub('N', run.headline or run.cause or '')[:120]}"
        if kind in self.errors or len(self.errors) < MOST_ERROR_KINDS:
            self.errors[kind] += 1


class SweepCounts:
    def __init__(self, collections: Sequence[Path] = ()) -> None:
        self._collections, self._levels = collections, LevelCounts()
        self.tasks: defaultdict[str, TaskCounts] = defaultdict(TaskCounts)
        self.entries = self.reused = 0
        self.has_speedups = False
        self.differences: list[Difference] = []
        self.difference_count = 0
        self._started = now()

    def add(self, run: Run) -> None:
        self.tasks[run.task].add(run)
        self._levels.add(run)
        self.entries += 1
        self.has_speedups |= bool(run.speedup or run.speedup_as_published)
        if run.as_published is not None and run.as_published != (run.verdict is Verdict.ACCEPTED):
            self.difference_count += 1
            why = run.headline or "It misses the reference only by the reference's own rounding, or by a tie."
            if len(self.differences) < MOST_DIFFERENCES:
                self.differences.append(
                    Difference(run.id, run.name, run.task, run.verdict, run.as_published, why)
                )
        self.reused += run.created < self._started

    def levels(self) -> dict[str, Level]:
        names: list[str] = []
        # A folder that has gone meanwhile must not cost a sweep its summary.
        with contextlib.suppress(InputError):
            names = task_names(self._collections) if self._levels.verdicts else []
        return self._levels.levels(names)


def fast_p(tasks: Collection[TaskCounts], as_published: bool = False) -> dict[float, float]:
    """The share of a task's entries that are correct and at least p times as fast as the baseline, as a mean
    over the tasks. Only the published figure counts those whose answer is constant.
    """
    if as_published:
        counted = [(task.fast_as_published, task) for task in tasks]
    else:
        counted = [(task.fast, task) for task in tasks if not task.is_constant]
    return {
        p: statistics.fmean([fast[p] / task.verdicts.total() for fast, task in counted] or [0.0])
        for p in FAST_P_SPEEDUPS
    }
