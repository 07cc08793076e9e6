"""A sweep of KernelBench problems, level by level, by that benchmark's own definitions."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kernelcup.formats.kernelbench.names import ProblemName, parse_problem, parse_sample
from kernelcup.model.failure import Cause
from kernelcup.model.run import Run, Verdict
from kernelcup.model.statistics import pass_at_k

SPEEDUPS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)


class Level(NamedTuple):
    problems: int
    """How many problems the level has, attempted or not."""
    attempted: int
    unjudged: int
    """How many entries got a verdict that says nothing about them."""
    constant: list[int]
    """The problems whose answer ignores their input. `fast_p` and `pass_at_k` leave them out."""
    fast_p: dict[float, float]
    """The share of the problems whose sample 0 is correct and over p times as fast as the baseline."""
    fast_p_as_published: dict[float, float]
    """The same by KernelBench's own rule, over all the problems."""
    pass_at_k: dict[int, float]


class LevelCounts:
    def __init__(self) -> None:
        self.verdicts: defaultdict[ProblemName, Counter[Verdict]] = defaultdict(Counter)
        # These are sample 0's speedups by our rules and by theirs: 0 if it was not timed, and None if wrong.
        self._first_speedups: dict[ProblemName, tuple[float | None, float | None]] = {}
        self._constant: set[ProblemName] = set()

    def add(self, run: Run) -> None:
        """Where no entry's name says that it is sample 0, the first entry without a number stands in."""
        if problem := parse_problem(run.task):
            self.verdicts[problem][run.verdict] += 1
            if run.cause == Cause.CONSTANT_ANSWER:
                self._constant.add(problem)
            if (
                sample.number == 0
                if (sample := parse_sample(run.name))
                else problem not in self._first_speedups
            ):
                self._first_speedups[problem] = (
                    (run.speedup or 0.0) if run.verdict is Verdict.ACCEPTED else None,
                    (run.speedup_as_published or 0.0) if run.as_published else None,
                )

    def levels(self, task_names: Iterable[str]) -> dict[str, Level]:
        """The problems among `task_names` count towards their level even if no entry attempted them."""
        listed = [*filter(None, map(parse_problem, task_names))]
        return {group: self._level(group, listed) for group in sorted({p.group for p in self.verdicts})}

    def _level(self, group: str, listed: list[ProblemName]) -> Level:
        attempted = {problem: counts for problem, counts in self.verdicts.items() if problem.group == group}
        level = next(iter(attempted)).level
        size = len({problem.number for problem in [*attempted, *listed] if problem.level == level})
        ranking = [counts for problem, counts in attempted.items() if problem not in self._constant]
        constant = sorted(problem.number for problem in attempted if problem in self._constant)
        firsts = [self._first_speedups.get(problem, (None, None)) for problem in attempted]
        return Level(
            problems=size,
            attempted=len(attempted),
            unjudged=sum(not verdict.is_judgement for counts in ranking for verdict in counts.elements()),
            constant=constant,
            fast_p=_fast_p([ours for ours, _ in firsts], size - len(constant)),
            fast_p_as_published=_fast_p([theirs for _, theirs in firsts], size),
            pass_at_k=pass_at_k([(counts.total(), counts[Verdict.ACCEPTED]) for counts in ranking]),
        )


def _fast_p(speedups: list[float | None], problems: int) -> dict[float, float]:
    correct = [speedup for speedup in speedups if speedup is not None]
    return {p: sum(speedup > p or not p for speedup in correct) / max(problems, 1) for p in SPEEDUPS}
