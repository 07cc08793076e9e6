"""Boards: who stands where, and who cannot be told apart."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, TypeVar

from msgspec import Struct

from kernelcup.model.statistics import lasting_error_us
from kernelcup.results.store import BoardKey, Store, Summary

Item = TypeVar("Item")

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
    final: bool = False

    @property
    def key(self) -> BoardKey:
        return self.task, self.task_version, self.device, self.timing_method


def rank(store: Store, runs: Iterable[Summary], final: bool = False) -> list[Board]:
    """Orders the boards by task, and a task's most recently changed board first."""
    runs_by_board: defaultdict[BoardKey, list[Summary]] = defaultdict(list)
    for run in runs:
        runs_by_board[run.board].append(run)
    boards = [
        Board(
            task=name,
            task_version=version,
            device=device,
            timing_method=method,
            rows=(rows := ranked_rows(quickest_first(own), method)),
            forgeable=method in FORGEABLE_METHODS,
            not_replayed=store.clock_cause(rows[0].id) if method == "clock" else None,
            final=final,
        )
        for (name, version, device, method), own in runs_by_board.items()
    ]
    boards.sort(
        key=lambda board: (max(run.created for run in runs_by_board[board.key]), board.key), reverse=True
    )
    return sorted(boards, key=lambda board: board.task)


def quickest_first(runs: Iterable[Summary]) -> list[Summary]:
    return sorted(runs, key=lambda run: (run.score_us, run.received, run.id))


def improvements(quickest: Iterable[tuple[Hashable, Any, Item]]) -> Iterator[Item]:
    """Takes items with their groups and times, quickest first. Keeps those that once led their group."""
    earliest: dict[Hashable, Any] = {}
    for group, received, item in quickest:
        if group not in earliest or received < earliest[group]:
            earliest[group] = received
            yield item


def ranked_rows(
    runs: list[Summary], method: str, skipped: int = 0, leader: Row | None = None, head: Row | None = None
) -> list[Row]:
    """A run shares the rank of `head`, the best one of the group above it, unless it is clearly slower.

    Comparing with its neighbour instead would let a chain of small steps tie the first with the last. A later
    page of a board passes on how many rows it has skipped, and the leader and the head among them.
    """
    rows: list[Row] = []
    for position, run in enumerate(runs, start=skipped + 1):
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
            gap=run.score_us / leader.score_us - 1 if leader else 0.0,
            speedup=run.speedup,
            speed_of_light=run.speed_of_light,
            created=run.received,
        )
        rows.append(row)
        leader, head = leader or row, head if is_tied else row
    return rows
