"""A sweep of KernelBench problems, level by level, by that benchmark's own definitions."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kernelcup.formats.kernelbench.names import ProblemName, parse_problem, parse_sample
from kernelcup.model.run import Run, Verdict
from kernelcup.model.statistics import pass_at_k

SPEEDUPS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)


class Level(NamedTuple):
    problems: int
    """How many problems the level has, attempted or not."""
    attempted: int
    unjudged: int
    """How many entries got a verdict that says nothing about them."""
    fast_p: dict[float, float]
    """The share of the problems whose sample 0 is correct and over p times as fast as the baseline."""
    pass_at_k: dict[int, float]


class LevelCounts:
    def __init__(self) -> None:
        self.verdicts: defaultdict[ProblemName, Counter[Verdict]] = defaultdict(Counter)
        self._first_speedups: dict[ProblemName, float | None] = {}
        """Sample 0's speedup, which is 0 if it was not timed and None if it is wrong."""

    def add(self, run: Run) -> None:
        """Where no entry's name says that it is sample 0, the first entry without a number stands in."""
        if problem := parse_problem(run.task):
            self.verdicts[problem][run.verdict] += 1
            if (
                sample.number == 0
                if (sample := parse_sample(run.name))
                else problem not in self._first_speedups
            ):
                self._first_speedups[problem] = (
                    (run.speedup or 0.0) if run.verdict is Verdict.ACCEPTED else None
                )

    def levels(self, task_names: Iterable[str]) -> dict[str, Level]:
        """The problems among `task_names` count towards their level even if no entry attempted them."""
        listed = [*filter(None, map(parse_problem, task_names))]
        return {group: self._level(group, listed) for group in sorted({p.group for p in self.verdicts})}

    def _level(self, group: str, listed: list[ProblemName]) -> Level:
        attempted = {problem: counts for problem, counts in self.verdicts.items() if problem.group == group}
        level = next(iter(attempted)).level
        size = len({problem.number for problem in [*attempted, *listed] if problem.level == level})
        speedups = [speedup for speedup in map(self._first_speedups.get, attempted) if speedup is not None]
        return Level(
            problems=size,
            attempted=len(attempted),
            unjudged=sum(not v.is_judgement for counts in attempted.values() for v in counts.elements()),
            fast_p={p: sum(speedup > p or not p for speedup in speedups) / size for p in SPEEDUPS},
            pass_at_k=pass_at_k(
                [(counts.total(), counts[Verdict.ACCEPTED]) for counts in attempted.values()]
            ),
        )
