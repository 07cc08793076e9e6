"""Boards by team, and the points that add them up."""

from dataclasses import dataclass

from msgspec import Struct

from kernelcup.contest.rules import Contest, Phase
from kernelcup.results.ranking import Board, Row, rank, records
from kernelcup.results.store import Store, Summary

# Sums of the same points in another order differ in their last bits.
POINT_DECIMALS = 9


class TaskPoints(Struct, frozen=True):
    points: float
    score_us: float


class Standing(Struct, frozen=True):
    rank: int
    team: str
    points: float
    tasks: dict[str, TaskPoints]


class Standings(Struct, frozen=True, kw_only=True):
    contest: str
    phase: Phase
    tasks: list[str]
    rows: list[Standing]
    forgeable: bool


@dataclass(frozen=True, eq=False)
class Results:
    """Results never change, so whatever is drawn from them can be kept for as long as they are current."""

    boards: list[Board]
    """The boards come in the contest's order of tasks."""
    scoring: dict[str, Board]
    """For each task, the board that gives its points."""
    records: dict[tuple[str, str, str, str], list[Row]]
    standings: Standings


def results_of(contest: Contest, store: Store, phase: Phase, runs: list[Summary]) -> Results:
    """Each run's author is a team. One that has only unranked runs is listed with no points."""
    runs = sorted(runs, key=lambda run: run.received)
    teams: dict[str, dict[str, TaskPoints]] = {run.author: {} for run in runs}
    ranked = sorted((r for r in runs if r.ranked and r.task in contest.tasks), key=lambda r: r.score_us or 0)
    bests = {(run.board, run.author): run for run in reversed(ranked)}
    order = list(contest.tasks)
    boards = sorted(
        rank(store, bests.values()), key=lambda board: (order.index(board.task), -len(board.rows))
    )
    scoring = {board.task: board for board in reversed(boards)}
    for board in reversed(scoring.values()):
        for row in board.rows:
            teams[row.author][board.task] = TaskPoints(board.rows[0].score_us / row.score_us, row.score_us)
    standings = Standings(
        contest=contest.name,
        phase=phase,
        tasks=[task for task in order if task in scoring or (contest.file and phase is not Phase.UPCOMING)],
        rows=_ranked(teams),
        forgeable=any(board.forgeable for board in scoring.values()),
    )
    return Results(boards, scoring, records(store, ranked), standings)


def _ranked(teams: dict[str, dict[str, TaskPoints]]) -> list[Standing]:
    totals = {
        team: round(sum((task.points for task in tasks.values()), 0.0), POINT_DECIMALS)
        for team, tasks in teams.items()
    }
    rows: list[Standing] = []
    for position, team in enumerate(sorted(totals, key=lambda team: -totals[team]), 1):
        is_tied = rows and rows[-1].points == totals[team]
        rows.append(Standing(rows[-1].rank if is_tied else position, team, totals[team], teams[team]))
    return rows
