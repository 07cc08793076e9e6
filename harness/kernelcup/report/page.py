"""The boards, or a contest's archive, as one page, which needs no script, no network and no other file."""

import math
from dataclasses import dataclass, field

from kernelcup.report.boards import phase_note
from kernelcup.report.commits import histories
from kernelcup.report.html import TEMPLATES, charts, macro
from kernelcup.results.ranking import Board, Row
from kernelcup.results.scoreboard import Scoreboard

# Unless told otherwise, these keep a page under 5 MB however large its store is.
MOST_BOARDS = 500
MOST_ROWS = 2500
BOARD_ROWS = 100
CHARTS_AND_SOURCES_BYTES = 2_000_000
STANDINGS_ROWS = 1000
# Colours make a source several times as long, so only the first sources get them.
COLOURED_CHARACTERS = 150_000

ABRIDGED = "To keep this page small, some of it was left out. `report --top N` shows N entries of each board."


@dataclass
class Section:
    board: Board
    rows: list[Row]
    charts: str = ""
    sources: list[str] = field(default_factory=list)


def render_page(
    scoreboard: Scoreboard, live: bool, top: int | None, with_sources: bool, with_standings: bool
) -> tuple[str, bool]:
    """Gives the page, and whether anything was left out to keep it small."""
    rules, results = scoreboard.rules, scoreboard.results(live)
    boards, notices = results.boards, scoreboard.notices(live)
    are_sources_public = rules is None or (rules.public_sources and scoreboard.phase().is_over)
    shown = boards if top else boards[:MOST_BOARDS]
    depth = top or min(BOARD_ROWS, MOST_ROWS // max(len(shown), 1))
    sections = [Section(board, board.rows[:depth]) for board in shown]
    is_abridged = not top and sum(len(s.rows) for s in sections) < sum(len(board.rows) for board in boards)
    room_bytes = math.inf if top else CHARTS_AND_SOURCES_BYTES

    def fits(part: str) -> bool:
        nonlocal room_bytes, is_abridged
        if (nbytes := len(part.encode())) > room_bytes:
            is_abridged = True
            return False
        room_bytes -= nbytes
        return True

    for section in sections:
        if fits(drawn := charts(scoreboard, results, section.board)):
            section.charts = drawn
    # Every board's leader comes before any runner-up.
    entries = [(place, section, row) for section in sections for place, row in enumerate(section.rows)]
    colour_left = COLOURED_CHARACTERS
    for _, section, row in sorted(entries, key=lambda entry: entry[0]):
        if with_sources and (live or are_sources_public):
            run = scoreboard.store.load(row.id)
            colour_left -= sum(map(len, run.entry.files.values()))
            if fits(source := macro(TEMPLATES, "boards.html", "source", run, row.author, colour_left >= 0)):
                section.sources.append(source)
    judged_commits = histories(scoreboard.store.by_commit(scoreboard.task)) if rules is None else []
    drawn_histories = (macro(TEMPLATES, "commits.html", "history", found) for found in judged_commits)
    fitting_histories = list(filter(fits, drawn_histories))
    standings = results.standings if rules and with_standings else None
    teams = standings.rows[: max(top or 0, STANDINGS_ROWS)] if standings else []
    html = TEMPLATES.get_template("report.html").render(
        rules=rules,
        phase=results.phase,
        phase_notes=phase_note(results.phase, notices, live),
        notices=notices,
        standings=standings,
        teams=teams,
        sections=sections,
        histories=fitting_histories,
        abridged=ABRIDGED if is_abridged else None,
    )
    return html, is_abridged
