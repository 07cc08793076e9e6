"""The terminal: colour for people, and plain, unwrapped text for pipes."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelcup.model.run import Verdict
from kernelcup.report import text

if TYPE_CHECKING:
    from kernelcup.protocol.jobs import Progress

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
    """A column whose header begins with `>` is aligned to the right."""
    rows: Sequence[Sequence[str]]

    @property
    def numeric(self) -> list[bool]:
        return [header.startswith(">") for header in self.headers]

    def cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        """Gives the headers and then the rows."""
        lines = [[header.removeprefix(">") for header in self.headers], *self.rows]
        return [[escape(cell) for cell in line] for line in lines]

    def plain(self) -> str:
        columns = []
        for cells, is_number in zip(zip(*self.cells(text.one_line), strict=True), self.numeric, strict=True):
            width = max(map(cell_len, cells))
            padded = ((cell, " " * (width - cell_len(cell))) for cell in cells)
            columns.append([gap + cell if is_number else cell + gap for cell, gap in padded])
        return "".join("  ".join(line).rstrip() + "\n" for line in zip(*columns, strict=True))

    def markdown(self) -> str:
        headers, *rows = self.cells(text.markdown)
        rule = ["--:" if is_number else "---" for is_number in self.numeric]
        return "\n".join(f"| {' | '.join(line)} |" for line in [headers, rule, *rows])


class Terminal:
    def __init__(self, stderr: bool = False) -> None:
        self._is_live = (sys.stderr if stderr else sys.stdout).isatty()
        self._console = Console(stderr=stderr, force_terminal=self._is_live)

    def line(self, content: str = "", style: str = "") -> None:
        self._console.print(Text(text.one_line(content), style), soft_wrap=True)

    def block(self, content: str, style: str = "") -> None:
        """Indents the text, so that no line of it can pass for one of ours."""
        for line in text.printable(content).splitlines():
            self._console.print(Text(f"  {line}", style), soft_wrap=True)

    def table(self, grid: Grid, total: int = 0, flag: str = "--json") -> None:
        """If the grid has only some of `total` rows, a last line names the flag that gives the rest."""
        if self._is_live:
            table = Table(box=None, pad_edge=False, header_style="bold dim")
            headers, *rows = grid.cells(text.one_line)
            for header, is_number in zip(headers, grid.numeric, strict=True):
                table.add_column(Text(header), justify="right" if is_number else "left", overflow="fold")
            for row in rows:
                table.add_row(*map(Text, row))
            self._console.print(table)
        else:
            self._console.file.write(grid.plain())
        if total > len(grid.rows):
            self.line(f"and {total - len(grid.rows):,} more (see {flag})", "dim")


def verdict_style(verdict: Verdict) -> str:
    return {0: "bold green", 1: "bold red", 3: "bold yellow"}[verdict.exit_code]


@contextlib.contextmanager
def progress_bar(label: str, estimate: bool = False) -> Iterator[Callable[[str, int, int | None], None]]:
    """Yields `show(label, done, total)`. It draws on standard error, and only if that is a terminal."""
    from rich import progress

    with progress.Progress(
        progress.SpinnerColumn(),
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn() if estimate else progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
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
