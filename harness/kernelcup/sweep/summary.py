"""What a sweep amounts to, in memory that grows with its tasks and not with its entries."""

import contextlib
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from kernelcup.formats.catalog import task_names
from kernelcup.formats.kernelbench.summary import Level, LevelCounts
from kernelcup.model.errors import InputError
from kernelcup.model.run import Run, Verdict
from kernelcup.model.submission import now

FAST_P_SPEEDUPS = (0.0, 0.5, 1.0, 1.5, 2.0)
MOST_ERROR_KINDS = 1000

# A number also counts between underscores, as in `sample_3_kernel.py`.
_NUMBER = re.compile(r"(?<![A-Za-z\d])\d[\d,.]*(e[-+]\d+)?")


class TaskCounts:
    def __init__(self) -> None:
        self.version = ""
        """The version is empty for a task that was not found."""
        self.verdicts: Counter[Verdict] = Counter()
        self.errors: Counter[str] = Counter()
        self.fast: Counter[float] = Counter()

    def add(self, run: Run) -> None:
        self.version = run.task_version
        self.verdicts[run.verdict] += 1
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
        self._started = now()

    def add(self, run: Run) -> None:
        self.tasks[run.task].add(run)
        self._levels.add(run)
        self.entries += 1
        self.has_speedups |= run.speedup is not None
        self.reused += run.created < self._started

    def levels(self) -> dict[str, Level]:
        names: list[str] = []
        # A folder that has gone meanwhile must not cost a sweep its summary.
        with contextlib.suppress(InputError):
            names = task_names(self._collections) if self._levels.verdicts else []
        return self._levels.levels(names)


def fast_p(tasks: Collection[TaskCounts]) -> dict[float, float]:
    """The share of a task's entries that are correct and at least p times as fast as the baseline, as a mean
    over the tasks.
    """
    return {
        p: statistics.fmean([task.fast[p] / task.verdicts.total() for task in tasks] or [0.0])
        for p in FAST_P_SPEEDUPS
    }
