"""Renders the site. What everyone sees alike is drawn once for each state of the results."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from datetime import datetime, timezone
from time import monotonic
from typing import NamedTuple

from markupsafe import Markup

from kernelcup.contest.roster import Member
from kernelcup.contest.rules import in_words
from kernelcup.contest.service import Service
from kernelcup.model.run import Verdict
from kernelcup.model.submission import moment
from kernelcup.model.task import describe_params
from kernelcup.report.html import charts, macro, templates
from kernelcup.report.runs import case_footnotes, case_grid, profile_grid
from kernelcup.report.sources import source_html
from kernelcup.report.statements import SCORES, case_grids
from kernelcup.report.terminal import STAGES
from kernelcup.results.contests import Phase, Schedule
from kernelcup.results.ranking import Board
from kernelcup.results.standings import Results

KEPT_PARTS = 128
PAGE_ROWS = 100
# A page stays quick to make and to load whatever was uploaded. `kernelcup show` prints the rest.
SHOWN_CHARACTERS = 200_000
# Colouring sources may take this share of the server's time.
COLOURING_SHARE = 0.2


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
            "moment": moment,
            "scoreboard": service.scoreboard,
            "case_footnotes": case_footnotes,
            "case_grid": case_grid,
            "case_grids": case_grids,
            "profile_grid": profile_grid,
            "Verdict": Verdict,
            "SCORES": SCORES,
            "STAGES": STAGES,
            "PAGE_ROWS": PAGE_ROWS,
            "SHOWN_CHARACTERS": SHOWN_CHARACTERS,
        }
        self._parts: dict[tuple[Results, Hashable], Markup] = {}
        self._next_colouring = monotonic()

    def warm_up(self) -> None:
        """Compiles the templates and the lexers, for which the first visitors would otherwise wait."""
        for name in self.templates.list_templates(["html"]):
            self.templates.get_template(name)
        for name in ("entry.py", "entry.cu"):
            source_html(name, "")

    @contextlib.contextmanager
    def colouring(self) -> Iterator[bool]:
        """Tells whether a page may have colours, which take ten times as long as the rest of it."""
        began = monotonic()
        yield (is_allowed := began >= self._next_colouring)
        if is_allowed:
            self._next_colouring = began + (monotonic() - began) / COLOURING_SHARE

    def render(self, name: str, viewer: Member | None, **values: object) -> str:
        now, schedule = datetime.now(timezone.utc), self._service.contest.schedule
        phase = self._service.scoreboard.phase()
        shared = {
            "viewer": viewer,
            "now": now,
            "phase": phase,
            "clock": _clock(schedule, phase, now),
            "elapsed": _percent(schedule, now),
            "freeze": _percent(schedule, schedule.freeze),
        }
        return self.templates.get_template(f"{name}.html").render(shared | values)

    def standings(self, results: Results, page: int) -> Markup:
        return self._kept(
            results, page, lambda: macro(self.templates, "results.html", "standings", results.standings, page)
        )

    def boards(self, results: Results, task: str, page: int, has_links: bool, live: bool) -> Markup:
        def draw() -> Markup:
            drawn = [(board, self._charts(results, board)) for board in results.boards if board.task == task]
            return macro(
                self.templates, "results.html", "boards", drawn, results.phase, page, has_links, live
            )

        return self._kept(results, (task, page, has_links, live), draw)

    def _charts(self, results: Results, board: Board) -> Markup:
        return self._kept(
            results, board.key, lambda: charts(self.templates, self._service.scoreboard, results, board)
        )

    def _kept(self, results: Results, key: Hashable, draw: Callable[[], Markup]) -> Markup:
        if (part := self._parts.get((results, key))) is None:
            if len(self._parts) >= KEPT_PARTS:
                self._parts = {}
            part = self._parts[results, key] = draw()
        return part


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
