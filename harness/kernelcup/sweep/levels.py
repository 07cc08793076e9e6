"""A sweep of KernelBench problems, level by level, by that benchmark's own definitions."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelcup.formats.catalog import kernelbench_problems
from kernelcup.formats.kernelbench.names import ProblemName, parse_problem
from kernelcup.model.errors import InputError
from kernelcup.sweep.summary import TaskCounts, pass_at_k

SPEEDUPS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)


class Level(NamedTuple):
    problems: int
    """All that the level has, attempted or not."""
    attempted: int
    unjudged: int
    """Entries whose verdicts say nothing about them."""
    fast_p: dict[float, float]
    """The share of the problems whose sample 0 is correct and over p times as fast as the baseline."""
    pass_at_k: dict[int, float]


def levels_of(tasks: Mapping[str, TaskCounts], collections: Sequence[Path]) -> dict[str, Level]:
    groups: defaultdict[str, dict[ProblemName, TaskCounts]] = defaultdict(dict)
    for name, counts in tasks.items():
        if problem := parse_problem(name):
            groups[problem.group][problem] = counts
    listed: list[ProblemName] = []
    # A folder that has gone meanwhile must not cost a sweep its summary.
    with contextlib.suppress(InputError):
        listed = kernelbench_problems(collections) if groups else []
    return {name: _level(groups[name], listed) for name in sorted(groups)}


def _level(attempted: dict[ProblemName, TaskCounts], listed: list[ProblemName]) -> Level:
    level, tasks = next(iter(attempted)).level, attempted.values()
    size = len({problem.number for problem in [*attempted, *listed] if problem.level == level})
    speedups = [task.first_speedup for task in tasks if task.first_speedup is not None]
    return Level(
        problems=size,
        attempted=len(tasks),
        unjudged=sum(n for task in tasks for verdict, n in task.verdicts.items() if not verdict.is_judgement),
        fast_p={p: sum(speedup > p or not p for speedup in speedups) / size for p in SPEEDUPS},
        pass_at_k=pass_at_k(tasks),
    )
