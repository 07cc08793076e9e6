"""What the offline page and the server's site both draw with."""

import itertools
from collections.abc import Sequence

import jinja2
from markupsafe import Markup
from msgspec.structs import replace

from kernelcup.report import text
from kernelcup.report.boards import FORGEABLE, board_warning
from kernelcup.report.charts import case_chart, record_chart
from kernelcup.report.sources import source_html
from kernelcup.results.ranking import Board, Row
from kernelcup.results.scoreboard import Scoreboard
from kernelcup.results.standings import Results, Standing

CHARTED_ENTRIES = 5


def templates(*packages: str) -> jinja2.Environment:
    """Loads the templates of these packages, which may also use the report's templates and style."""
    loaders = [jinja2.PackageLoader(name) for name in (*packages, "kernelcup.report")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([*loaders, jinja2.PackageLoader("kernelcup.report", "static")]),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.globals |= {
        "text": text,
        "FORGEABLE": FORGEABLE,
        "board_warning": board_warning,
        "source_html": source_html,
        "shared_ranks": _shared_ranks,
    }
    return environment


def macro(environment: jinja2.Environment, template: str, name: str, *arguments: object) -> Markup:
    return Markup(getattr(environment.get_template(template).module, name)(*arguments))


def charts(environment: jinja2.Environment, scoreboard: Scoreboard, results: Results, board: Board) -> Markup:
    runs = [replace(scoreboard.store.load(row.id), author=row.author) for row in board.rows[:CHARTED_ENTRIES]]
    records = results.records[board.key]
    # A final has one run for each team, so its record over time is that of the public cases.
    if board.final and (public := (live := scoreboard.results(live=True)).scoring.get(board.task)):
        records = live.records[public.key]
    record = record_chart(records, until=max(row.created for row in [*board.rows, *records]))
    return macro(environment, "boards.html", "charts", runs, case_chart(runs), record, board.final)


def _shared_ranks(rows: Sequence[Row | Standing]) -> set[int | None]:
    return {row.rank for row, below in itertools.pairwise(rows) if row.rank == below.rank}


def _printable(value: object) -> object:
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
