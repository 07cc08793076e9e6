"""Renders the site. What everyone sees alike is drawn once for each state of the results."""

import contextlib
import functools
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from time import monotonic
from typing import NamedTuple
from urllib.parse import quote

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from markupsafe import Markup

from kernelcup.contest.rules import in_words
from kernelcup.model.run import Verdict
from kernelcup.model.submission import moment
from kernelcup.model.task import describe_params
from kernelcup.report.html import FOLDERS, TEMPLATES, charts, macro, source_html
from kernelcup.report.runs import case_footnotes, case_grid, profile_grid
from kernelcup.report.statements import SCORES, case_grids
from kernelcup.report.terminal import STAGES
from kernelcup.results.contests import Phase, Schedule
from kernelcup.results.ranking import Board, Results
from kernelcup.results.scoreboard import Scoreboard
from kernelcup.server.exchanges import service_of
from kernelcup.server.sessions import form_key, own_page, viewer_of

KEPT_PARTS = 64
PAGE_ROWS = 100
LISTED_SUBMISSIONS = 50
# A page stays quick to make and to load whatever was uploaded. `kernelcup show` prints the rest.
SHOWN_CHARACTERS = 200_000
# Colouring sources may take this share of the server's time.
COLOURING_SHARE = 0.2

SITE = TEMPLATES.overlay(loader=jinja2.FileSystemLoader([Path(__file__).with_name("templates"), *FOLDERS]))
SITE.globals = TEMPLATES.globals | {
    "describe_params": describe_params,
    "in_words": in_words,
    "moment": moment,
    "case_footnotes": case_footnotes,
    "case_grid": case_grid,
    "case_grids": case_grids,
    "profile_grid": profile_grid,
    "Verdict": Verdict,
    "SCORES": SCORES,
    "STAGES": STAGES,
    "PAGE_ROWS": PAGE_ROWS,
    "LISTED_SUBMISSIONS": LISTED_SUBMISSIONS,
    "SHOWN_CHARACTERS": SHOWN_CHARACTERS,
}

_next_colouring = 0.0


class Clock(NamedTuple):
    label: str
    until: datetime
    left: str


def render(request: Request, name: str, code: int = 200, **values: object) -> Response:
    service, now, path = service_of(request), datetime.now(timezone.utc), quote(request.scope["path"])
    schedule, phase = service.contest.schedule, service.scoreboard.phase()
    query = request.scope["query_string"].decode("latin-1") if request.method == "GET" else ""
    shared = {
        "page": name,
        "request": request,
        "address": str(request.base_url).rstrip("/"),
        "back": "" if path in ("/", "/sign-out") else own_page(f"{path}?{query}".removesuffix("?")),
        "viewer": viewer_of(request),
        "form_key": form_key(request),
        "contest": service.contest,
        "capacity": service.capacity,
        "scoreboard": service.scoreboard,
        "now": now,
        "phase": phase,
        "clock": _clock(schedule, phase, now),
        "elapsed": _percent(schedule, now),
        "freeze": _percent(schedule, schedule.freeze),
    }
    return HTMLResponse(SITE.get_template(f"{name}.html").render(shared | values), code)


@functools.lru_cache(KEPT_PARTS)
def drawn_standings(results: Results, page: int) -> Markup:
    return macro(SITE, "results.html", "standings", results.standings, page)


@functools.lru_cache(KEPT_PARTS)
def drawn_boards(
    scoreboard: Scoreboard, results: Results, task: str, page: int, has_links: bool, live: bool
) -> Markup:
    charted = _charted_boards(scoreboard, results, task)
    return macro(SITE, "results.html", "boards", charted, results.phase, page, has_links, live)


@functools.lru_cache(KEPT_PARTS)
def _charted_boards(scoreboard: Scoreboard, results: Results, task: str) -> list[tuple[Board, Markup]]:
    return [(board, charts(scoreboard, results, board)) for board in results.boards if board.task == task]


def warm_up() -> None:
    """Compiles the templates and the lexers, for which the first visitors would otherwise wait."""
    for name in SITE.list_templates(["html"]):
        SITE.get_template(name)
    for name in ("entry.py", "entry.cu"):
        source_html(name, "")


@contextlib.contextmanager
def colouring() -> Iterator[bool]:
    """Tells whether a page may have colours, which take ten times as long as the rest of it."""
    global _next_colouring
    began = monotonic()
    yield (is_allowed := began >= _next_colouring)
    if is_allowed:
        _next_colouring = began + (monotonic() - began) / COLOURING_SHARE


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
