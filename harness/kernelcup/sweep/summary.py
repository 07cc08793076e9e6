"""What a sweep amounts to, in memory that grows with its tasks and not with its entries."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection

from kernelcup.formats.kernelbench.names import parse_sample
from kernelcup.model.run import Run, Verdict
from kernelcup.model.submission import now

FAST_P_SPEEDUPS = (0.0, 0.5, 1.0, 1.5, 2.0)
MOST_ERROR_KINDS = 1000
LARGEST_K = 100

# Also between underscores, as in the names of KernelBench's samples.
_NUMBER = re.compile(r"(?<![A-Za-z\d])\d[\d,.]*(e[-+]\d+)?")


class TaskCounts:
    def __init__(self) -> None:
        self.version = ""
        """Empty for a task that was not found."""
        self.verdicts: Counter[Verdict] = Counter()
        self.errors: Counter[str] = Counter()
        self.fast: Counter[float] = Counter()
        self.first_speedup: float | None = None
        """Of sample 0, or else of the first entry that has no number: None if it is wrong, 0 if untimed."""
        self._has_first = False

    def add(self, run: Run) -> None:
        self.version = run.task_version
        self.verdicts[run.verdict] += 1
        if sample.number == 0 if (sample := parse_sample(run.name)) else not self._has_first:
            self._has_first = True
            self.first_speedup = (run.speedup or 0.0) if run.verdict is Verdict.ACCEPTED else None
        if run.verdict is Verdict.ACCEPTED:
            self.fast.update(p for p in FAST_P_SPEEDUPS if (run.speedup or 0.0) >= p)
            return
        # Without the numbers that make each one unique.
        kind = f"{run.verdict}: {_NUMBER.sub('N', run.headline or run.cause or '')[:120]}"
        if kind in self.errors or len(self.errors) < MOST_ERROR_KINDS:
            self.errors[kind] += 1


class SweepCounts:
    def __init__(self) -> None:
        self.tasks: defaultdict[str, TaskCounts] = defaultdict(TaskCounts)
        self.entries = self.recalled = 0
        self.has_speedups = False
        self._started = now()

    def add(self, run: Run) -> None:
        self.tasks[run.task].add(run)
        self.entries += 1
        self.has_speedups |= run.speedup is not None
        self.recalled += run.created < self._started


def fast_p(tasks: Collection[TaskCounts]) -> dict[float, float]:
    """The share of a task's entries that are correct and at least p times as fast as the baseline, as a mean
    over the tasks.
    """
    return {
        p: statistics.fmean([task.fast[p] / task.verdicts.total() for task in tasks] or [0.0])
        for p in FAST_P_SPEEDUPS
    }


def pass_at_k(tasks: Collection[TaskCounts]) -> dict[int, float]:
    """The chance that one of k entries drawn from a task's is correct, as a mean over the tasks.

    Of the ways to draw k from n, those that take only from the wrong ones fail.
    """
    sizes = [(task.verdicts.total(), task.verdicts[Verdict.ACCEPTED]) for task in tasks]
    largest_k = min(min((count for count, _ in sizes), default=0), LARGEST_K)
    return {
        k: statistics.fmean(1 - math.comb(count - right, k) / math.comb(count, k) for count, right in sizes)
        for k in range(1, largest_k + 1)
    }
