"""What the offline page and the server's site both draw with."""

import jinja2
from markupsafe import Markup

from kernelcup.report import text
from kernelcup.report.boards import FORGEABLE, board_warning
from kernelcup.report.charts import case_chart, record_chart
from kernelcup.results.ranking import Board, Row
from kernelcup.results.store import Store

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
    environment.globals |= {"text": text, "FORGEABLE": FORGEABLE, "board_warning": board_warning}
    return environment


def macro(environment: jinja2.Environment, template: str, name: str, *arguments: object) -> Markup:
    return Markup(getattr(environment.get_template(template).module, name)(*arguments))


def charts(environment: jinja2.Environment, store: Store, board: Board, records: list[Row]) -> Markup:
    runs = [store.load(row.id) for row in board.rows[:CHARTED_ENTRIES]]
    record = record_chart(records, until=max(row.created for row in [*board.rows, *records]))
    return macro(environment, "boards.html", "charts", runs, case_chart(runs), record)


def _printable(value: object) -> object:
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
