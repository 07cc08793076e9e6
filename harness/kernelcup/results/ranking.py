"""Boards: who stands where, and who cannot be told apart."""

import math
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from kernelcup.model.run import Run
from kernelcup.model.statistics import lasting_error_us
from kernelcup.results.store import Store, Summary

# Earlier releases had these timers, which ran in the entry's own process.
FORGEABLE_METHODS = ("cupti", "events")


class Row(Struct, frozen=True, kw_only=True):
    rank: int
    id: str
    author: str
    name: str
    score_us: float
    uncertainty_us: float
    gap: float
    """How far it is behind the leader, as a share of the leader's score."""
    speedup: float | None
    speed_of_light: float | None
    created: str
    """When its submission was received."""


class Board(Struct, frozen=True, kw_only=True):
    task: str
    task_version: str
    device: str
    timing_method: str
    rows: list[Row]
    forgeable: bool
    """Whether an entry could forge the timer that its scores come from."""
    not_replayed: str | None = None
    """Why this GPU's runs were timed by the judge's clock."""

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.task, self.task_version, self.device, self.timing_method


def boards_in(store: Store, task: str | None = None, every_run: bool = False) -> list[Board]:
    return rank(store, store.ranked(task) if every_run else store.personal_bests(task))


def rank(store: Store, runs: Iterable[Summary]) -> list[Board]:
    """Orders the boards by task, and a task's most recently changed board first."""
    runs_by_board: defaultdict[tuple[str, str, str, str], list[Summary]] = defaultdict(list)
    for run in runs:
        runs_by_board[run.board].append(run)
    boards = [
        Board(
            task=name,
            task_version=version,
            device=device,
            timing_method=method,
            rows=(rows := _rows(own, method)),
            forgeable=method in FORGEABLE_METHODS,
            not_replayed=store.clock_cause(rows[0].id) if method == "clock" else None,
        )
        for (name, version, device, method), own in runs_by_board.items()
    ]
    boards.sort(key=lambda board: max(run.created for run in runs_by_board[board.key]), reverse=True)
    return sorted(boards, key=lambda board: board.task)


def board_for(run: Run, boards: Iterable[Board]) -> Board | None:
    wanted = (run.task, run.task_version, run.environment.device, run.environment.timing_method)
    return next((board for board in boards if board.key == wanted), None)


def improvements(runs: Iterable[Summary]) -> list[Summary]:
    """Gives the runs that were the best so far on their board when they were received, quickest first."""
    found, earliest = [], dict[object, str]()
    for run in sorted(runs, key=lambda run: (run.score_us, run.received)):
        if run.board not in earliest or run.received < earliest[run.board]:
            found.append(run)
            earliest[run.board] = run.received
    return found


def records(store: Store, runs: Iterable[Summary]) -> dict[tuple[str, str, str, str], list[Row]]:
    """Gives for each board the rows that led it in turn, oldest first."""
    return {board.key: board.rows[::-1] for board in rank(store, improvements(runs))}


def _rows(runs: list[Summary], method: str) -> list[Row]:
    """A run shares the rank of the best one in the group above it, unless it is clearly slower than that one.

    Comparing with its neighbour instead would let a chain of small steps tie the first with the last.
    """
    rows: list[Row] = []
    head: Row | None = None
    for position, run in enumerate(sorted(runs, key=lambda run: (run.score_us, run.received)), start=1):
        assert run.score_us is not None
        uncertainty_us = run.uncertainty_us or 0.0
        is_tied = head is not None and run.score_us - head.score_us <= (
            math.hypot(uncertainty_us, head.uncertainty_us) + lasting_error_us(head.score_us, method)
        )
        row = Row(
            rank=head.rank if head and is_tied else position,
            id=run.id,
            author=run.author,
            name=run.name,
            score_us=run.score_us,
            uncertainty_us=uncertainty_us,
            gap=run.score_us / rows[0].score_us - 1 if rows else 0.0,
            speedup=run.speedup,
            speed_of_light=run.speed_of_light,
            created=run.received,
        )
        rows.append(row)
        head = head if is_tied else row
    return rows
