"""The terminal: colour for people, and plain, unwrapped text for pipes."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelcup.model.run import Verdict
from kernelcup.report import text

if TYPE_CHECKING:
    from kernelcup.protocol.jobs import Progress

UNWRAPPED = 10_000
STAGES = {
    "waiting": "Waiting for another run on this GPU",
    "loading": "Loading",
    "building": "Building",
    "testing": "Testing",
    "timing": "Timing",
    "baseline": "Timing the baseline",
}


class Grid(NamedTuple):
    headers: Sequence[str]
    """One that begins with `>` is aligned to the right."""
    rows: Iterable[Sequence[str]]

    def markdown(self) -> str:
        rule = ["--:" if header.startswith(">") else "---" for header in self.headers]
        lines = [[header.removeprefix(">") for header in self.headers], *self.rows]
        cells = [[text.markdown(cell) for cell in line] for line in lines]
        return "\n".join(f"| {' | '.join(line)} |" for line in [cells[0], rule, *cells[1:]])


class Terminal:
    def __init__(self, stderr: bool = False) -> None:
        is_live = (sys.stderr if stderr else sys.stdout).isatty()
        self.console = Console(
            stderr=stderr, width=None if is_live else UNWRAPPED, markup=False, highlight=False, emoji=False
        )

    def line(self, content: str = "", style: str = "") -> None:
        self.console.print(Text(text.one_line(content), style), soft_wrap=True)

    def block(self, content: str, style: str = "") -> None:
        """Indented, so that no line of it can pass for one of ours."""
        for line in text.printable(content).splitlines():
            self.console.print(Text(f"  {line}", style), soft_wrap=True)

    def table(self, grid: Grid) -> None:
        table = Table(box=None, pad_edge=False, header_style="bold dim")
        for header in grid.headers:
            is_number = header.startswith(">")
            name = Text(text.one_line(header.removeprefix(">")))
            table.add_column(name, justify="right" if is_number else "left", overflow="fold")
        for row in grid.rows:
            table.add_row(*(Text(text.one_line(cell)) for cell in row))
        for line in self.console.render_lines(table, pad=False):
            padded = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            padded.rstrip()
            self.console.print(padded, soft_wrap=True)


def verdict_style(verdict: Verdict) -> str:
    return {0: "bold green", 1: "bold red", 3: "bold yellow"}[verdict.exit_code]


@contextlib.contextmanager
def progress_bar(label: str, estimate: bool = False) -> Iterator[Callable[[str, int, int | None], None]]:
    """Yields `show(label, done, total)`. It draws on standard error, and only if that is a terminal."""
    from rich import progress

    clock = progress.TimeRemainingColumn() if estimate else progress.TimeElapsedColumn()
    description = progress.TextColumn("{task.description}", markup=False)
    columns = [
        progress.SpinnerColumn(),
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        clock,
        description,
    ]
    with progress.Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        redirect_stdout=False,
        speed_estimate_period=600,
        refresh_per_second=5,
    ) as bar:
        row = bar.add_task(label, total=None)
        yield lambda label, done, total: bar.update(
            row, description=text.one_line(label), completed=done, total=total
        )


@contextlib.contextmanager
def judging_progress() -> Iterator[Callable[["Progress"], None]]:
    with progress_bar("Starting") as show:
        yield lambda at: show(f"{STAGES[at.stage]} {at.detail}", at.done, at.total or None)
