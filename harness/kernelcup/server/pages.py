"""Renders the site. What everyone sees alike is drawn once for each state of the results."""

import functools
from datetime import UTC, datetime
from typing import NamedTuple

from markupsafe import Markup

from kernelcup.contest.roster import Member
from kernelcup.contest.rules import Phase, Schedule, in_words
from kernelcup.contest.service import Service
from kernelcup.contest.standings import Results
from kernelcup.model.run import Verdict
from kernelcup.model.task import describe_params
from kernelcup.report.html import charts, macro, templates
from kernelcup.report.runs import case_grid, profile_grid
from kernelcup.report.statements import SCORES, case_grids
from kernelcup.report.terminal import STAGES
from kernelcup.results.ranking import Board, Row

KEPT_PARTS = 64
TOP_ROWS = 100


class Clock(NamedTuple):
    label: str
    until: datetime
    left: str


class Pages:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.templates = templates("kernelcup.server")
        self.templates.globals |= {
            "contest": service.contest,
            "capacity": service.capacity,
            "describe_params": describe_params,
            "in_words": in_words,
            "case_grid": case_grid,
            "case_grids": case_grids,
            "profile_grid": profile_grid,
            "Verdict": Verdict,
            "SCORES": SCORES,
            "STAGES": STAGES,
        }
        self.standings = functools.lru_cache(KEPT_PARTS)(self._standings)
        self.boards = functools.lru_cache(KEPT_PARTS)(self._boards)

    def render(self, name: str, viewer: Member | None, **values: object) -> str:
        now, schedule, phase = (
            datetime.now(UTC),
            self._service.contest.schedule,
            self._service.scoreboard.phase(),
        )
        shared = {
            "viewer": viewer,
            "now": now,
            "phase": phase,
            "clock": _clock(schedule, phase, now),
            "elapsed": _percent(schedule, now),
            "freeze": _percent(schedule, schedule.freeze),
        }
        return self.templates.get_template(f"{name}.html").render(shared | values)

    def _standings(self, results: Results, is_whole: bool) -> Markup:
        return macro(self.templates, "results.html", "standings", results.standings, _top(is_whole))

    def _boards(self, results: Results, task: str, is_whole: bool) -> Markup:
        drawn = [
            (board, charts(self.templates, self._service.store, board, self._records(results, board)))
            for board in results.boards
            if board.task == task
        ]
        return macro(self.templates, "results.html", "boards", drawn, results.standings.phase, _top(is_whole))

    def _records(self, results: Results, board: Board) -> list[Row]:
        """A final has one run for each team, so its record over time is that of the public cases."""
        if results.standings.phase is Phase.FINAL:
            live = self._service.scoreboard.live()
            if public := live.scoring.get(board.task):
                return live.records[public.key]
        return results.records[board.key]


def _top(is_whole: bool) -> int | None:
    return None if is_whole else TOP_ROWS


def _clock(schedule: Schedule, phase: Phase, now: datetime) -> Clock | None:
    label, until = (
        ("Starts in", schedule.start) if phase is Phase.UPCOMING else ("Time left", schedule.deadline)
    )
    if until is None or phase.is_over:
        return None
    minutes, seconds = divmod(max(0, int((until - now).total_seconds())), 60)
    days, hours = divmod(minutes // 60, 24)
    return Clock(label, until, f"{f'{days}d ' if days else ''}{hours:02}:{minutes % 60:02}:{seconds:02}")


def _percent(schedule: Schedule, time: datetime | None) -> float | None:
    """Tells how far a time lies on the way from the start to the deadline."""
    if not (time and schedule.start and schedule.deadline and schedule.start < schedule.deadline):
        return None
    return round(min(max(100 * (time - schedule.start) / (schedule.deadline - schedule.start), 0), 100), 1)
