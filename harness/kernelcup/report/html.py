"""What the offline page, a notebook and the server's site all draw with."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

import jinja2
import pygments
from markupsafe import Markup, escape
from msgspec.structs import replace
from pygments.formatters import HtmlFormatter
from pygments.lexers import CudaLexer, PythonLexer

from kernelcup.model.entry import COMPILED_SUFFIXES, HEADER_SUFFIXES
from kernelcup.report import text
from kernelcup.report.boards import FORGEABLE, board_warning
from kernelcup.report.charts import case_chart, record_chart
from kernelcup.results.ranking import Board, Results, Row, Standing
from kernelcup.results.scoreboard import Scoreboard

FOLDERS = [Path(__file__).with_name("templates"), Path(__file__).with_name("static")]
CHARTED_ENTRIES = 5
# Colouring takes a millisecond or two for each thousand characters, so a longer file stays plain.
COLOURED_CHARACTERS = 40_000


def source_html(name: str, source: str, in_colour: bool = True) -> Markup:
    is_code = name.endswith((".py", *COMPILED_SUFFIXES, *HEADER_SUFFIXES))
    if in_colour and is_code and len(source) <= COLOURED_CHARACTERS:
        return _coloured(source, name.endswith(".py"))
    return escape(text.printable(source))


@functools.lru_cache(256)
def _coloured(source: str, is_python: bool) -> Markup:
    lexer = (PythonLexer if is_python else CudaLexer)(stripnl=False)
    return Markup(pygments.highlight(text.printable(source), lexer, HtmlFormatter(nowrap=True)))


def _shared_ranks(rows: Sequence[Row | Standing]) -> set[int | None]:
    return {row.rank for row, below in itertools.pairwise(rows) if row.rank == below.rank}


def _printable(value: object) -> object:
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(FOLDERS),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=_printable,
)
TEMPLATES.globals |= {
    "text": text,
    "FORGEABLE": FORGEABLE,
    "board_warning": board_warning,
    "source_html": source_html,
    "shared_ranks": _shared_ranks,
}


def macro(environment: jinja2.Environment, template: str, name: str, *arguments: object) -> Markup:
    return Markup(getattr(environment.get_template(template).module, name)(*arguments))


def charts(scoreboard: Scoreboard, results: Results, board: Board) -> Markup:
    runs = [replace(scoreboard.store.load(row.id), author=row.author) for row in board.rows[:CHARTED_ENTRIES]]
    records = results.records[board.key]
    # A final has one run for each team, so its record over time is that of the public cases.
    if board.final and (public := (live := scoreboard.results(live=True)).scoring.get(board.task)):
        records = live.records[public.key]
    record = record_chart(records, until=max(row.created for row in [*board.rows, *records]))
    return macro(TEMPLATES, "boards.html", "charts", runs, case_chart(runs), record, board.final)
