"""Boards, which say who stands where and who cannot be told apart, and the points that add them up."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import Struct

from kernelcup.model.statistics import lasting_error_us
from kernelcup.results.contests import Phase, Rules
from kernelcup.results.store import BoardKey, Store, Summary

Item = TypeVar("Item")

# Earlier releases had these timers, which ran in the entry's own process.
FORGEABLE_METHODS = ("cupti", "events")
# Sums of the same points in another order differ in their last bits.
POINT_DECIMALS = 9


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
        return BoardKey(self.task, self.task_version, self.device, self.timing_method)


class TaskPoints(Struct, frozen=True):
    points: float
    score_us: float


class Standing(Struct, frozen=True):
    rank: int | None
    """Nobody has a rank where nobody has a point."""
    team: str
    points: float
    tasks: dict[str, TaskPoints]


class Standings(Struct, frozen=True, kw_only=True):
    contest: str
    phase: Phase
    tasks: list[str]
    rows: list[Standing]
    forgeable: bool
    teams: int
    """How many rows there are in all. A server gives them a page at a time."""
    notices: list[str] = []
    """What a reader must know before trusting them, such as that the final is out of date."""


@dataclass(frozen=True, eq=False)
class Results:
    """Results never change, so whatever is drawn from them can be kept for as long as they are current."""

    boards: list[Board]
    """The boards come in the contest's order of tasks."""
    scoring: dict[str, Board]
    """For each task, the board that gives its points."""
    records: dict[BoardKey, list[Row]]
    """For each board, the rows that led it in turn, oldest first."""
    standings: Standings

    @property
    def phase(self) -> Phase:
        return self.standings.phase


def results_of(store: Store, rules: Rules | None, phase: Phase, runs: list[Summary]) -> Results:
    """Ranks runs that count, whose authors are teams. A team with no ranked run gets no points."""
    quickest: defaultdict[BoardKey, list[Summary]] = defaultdict(list)
    for run in quickest_first(run for run in runs if run.ranked):
        quickest[run.board].append(run)
    bests, records = {}, {}
    for key, own in quickest.items():
        bests[key] = quickest_first({run.author: run for run in reversed(own)}.values())
        leaders = list(improvements((key, run.received, run) for run in own))
        records[key] = ranked_rows(leaders, key.timing_method)[::-1]
    # Of a task's boards the most recently changed comes first, unless in a contest another has more teams.
    keys = sorted(bests, key=lambda key: (max(run.created for run in bests[key]), key), reverse=True)
    boards = [_board(store, key, bests[key], phase) for key in keys]
    order = list(rules.versions) if rules else []
    boards.sort(key=lambda board: (order.index(board.task), -len(board.rows)) if rules else board.task)
    scoring: dict[str, Board] = {}
    teams: dict[str, dict[str, TaskPoints]] = {run.author: {} for run in runs}
    for board in boards:
        if scoring.setdefault(board.task, board) is board:
            best_us = board.rows[0].score_us
            for row in board.rows:
                teams[row.author][board.task] = TaskPoints(best_us / row.score_us, row.score_us)
    shows_every_task = rules and rules.final_versions and phase is not Phase.UPCOMING
    standings = Standings(
        contest=rules.name if rules else "",
        phase=phase,
        tasks=order if shows_every_task else list(scoring),
        rows=_ranked_teams(teams),
        forgeable=any(board.forgeable for board in scoring.values()),
        teams=len(teams),
    )
    return Results(boards, scoring, records, standings)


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


def _board(store: Store, key: BoardKey, quickest: list[Summary], phase: Phase) -> Board:
    return Board(
        **key._asdict(),
        rows=ranked_rows(quickest, key.timing_method),
        forgeable=key.timing_method in FORGEABLE_METHODS,
        not_replayed=store.clock_cause(quickest[0].id) if key.timing_method == "clock" else None,
        final=phase is Phase.FINAL,
    )


def _ranked_teams(teams: dict[str, dict[str, TaskPoints]]) -> list[Standing]:
    totals = {
        team: round(sum((task.points for task in tasks.values()), 0.0), POINT_DECIMALS)
        for team, tasks in teams.items()
    }
    rows: list[Standing] = []
    for position, team in enumerate(sorted(totals, key=lambda team: (-totals[team], team)), 1):
        is_tied = rows and rows[-1].points == totals[team]
        place = rows[-1].rank if is_tied else position if rows or totals[team] else None
        rows.append(Standing(place, team, totals[team], teams[team]))
    return rows
