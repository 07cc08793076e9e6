"""Boards by team, and the points that add them up."""

from dataclasses import dataclass

from msgspec import Struct

from kernelcup.results.contests import Phase, Rules
from kernelcup.results.ranking import Board, Row, improvements, quickest_first, rank
from kernelcup.results.store import BoardKey, Store, Summary

# Sums of the same points in another order differ in their last bits.
POINT_DECIMALS = 9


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
    ranked = quickest_first(run for run in runs if run.ranked)
    bests = {(run.board, run.author): run for run in reversed(ranked)}
    boards = rank(store, bests.values(), final=phase is Phase.FINAL)
    order = list(rules.versions) if rules else []
    if rules:
        boards.sort(key=lambda board: (order.index(board.task), -len(board.rows)))
    scoring: dict[str, Board] = {}
    teams: dict[str, dict[str, TaskPoints]] = {run.author: {} for run in runs}
    for board in boards:
        if scoring.setdefault(board.task, board) is board:
            for row in board.rows:
                teams[row.author][board.task] = TaskPoints(
                    board.rows[0].score_us / row.score_us, row.score_us
                )
    shows_every_task = rules and rules.final_versions and phase is not Phase.UPCOMING
    standings = Standings(
        contest=rules.name if rules else "",
        phase=phase,
        tasks=order if shows_every_task else list(scoring),
        rows=_ranked(teams),
        forgeable=any(board.forgeable for board in scoring.values()),
        teams=len(teams),
    )
    held = rank(store, improvements((run.board, run.received, run) for run in ranked))
    return Results(boards, scoring, {board.key: board.rows[::-1] for board in held}, standings)


def _ranked(teams: dict[str, dict[str, TaskPoints]]) -> list[Standing]:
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
