"""The boards as one page, which needs no script, no network and no other file."""

import math
from dataclasses import dataclass, field

from kernelcup.report.html import charts, macro, templates
from kernelcup.results.ranking import Board, Row, boards_in, records
from kernelcup.results.store import Store

# Unless told otherwise, these keep a page under 5 MB however large its store is.
MOST_BOARDS = 500
MOST_ROWS = 2500
BOARD_ROWS = 100
CHARTS_AND_SOURCES_BYTES = 2_000_000

ABRIDGED = "To keep this page small, some of it was left out. `report --top N` shows N entries of each board."


@dataclass
class Section:
    board: Board
    rows: list[Row]
    charts: str = ""
    sources: list[str] = field(default_factory=list)


def render_page(store: Store, task: str | None, top: int | None, with_sources: bool) -> tuple[str, bool]:
    """Gives the page, and whether anything was left out to keep it small."""
    environment, boards = templates(), boards_in(store, task)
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

    held = records(store, store.ranked(task))
    for section in sections:
        if fits(drawn := charts(environment, store, section.board, held[section.board.key])):
            section.charts = drawn
    # Every board's leader comes before any runner-up.
    entries = [(place, section, row) for section in sections for place, row in enumerate(section.rows)]
    for _, section, row in sorted(entries, key=lambda entry: entry[0]) if with_sources else []:
        if fits(source := macro(environment, "boards.html", "source", store.load(row.id))):
            section.sources.append(source)
    template = environment.get_template("report.html")
    return template.render(sections=sections, is_abridged=is_abridged, ABRIDGED=ABRIDGED), is_abridged
