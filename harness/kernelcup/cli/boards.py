"""The boards, in the terminal and as a page."""

from pathlib import Path

import click
from msgspec.structs import replace

from kernelcup.cli import flags
from kernelcup.cli.arguments import connect
from kernelcup.cli.output import STANDARD_OUTPUT, Output, write
from kernelcup.model.errors import suggestion
from kernelcup.report.boards import boards_as_csv, boards_as_markdown, show_boards
from kernelcup.report.terminal import Terminal
from kernelcup.results.ranking import Board, boards_in
from kernelcup.results.store import Store

TABLE_ROWS = 20


@click.command()
@flags.task_filter
@click.option("--all", "every_run", is_flag=True, help="Every ranked run, not only each author's best.")
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="N",
    help=f"How many rows of each board. In a table, {TABLE_ROWS} by default.",
)
@click.option("--csv", "csv_path", type=flags.PATH, metavar="FILE|-", help="Write the boards as CSV.")
@click.option(
    "--markdown", "markdown_path", type=flags.PATH, metavar="FILE|-", help="Write them as Markdown."
)
@flags.server
@flags.store
@flags.json
def leaderboard(
    task: str | None,
    every_run: bool,
    top: int | None,
    csv_path: Path | None,
    markdown_path: Path | None,
    server: str | None,
    store_path: Path,
    json_path: Path | None,
) -> None:
    """Show each board: one task version, on one model of device, by one timing method."""
    output = Output(json_path, csv_path, markdown_path)
    if server:
        boards = _served_boards(output.terminal, server, task, every_run)
    else:
        with Store(store_path) as store:
            if not (boards := boards_in(store, task, every_run)):
                output.terminal.line(nothing_found(store, "ranked runs", task))
    if STANDARD_OUTPUT not in (json_path, csv_path, markdown_path):
        show_boards(output.terminal, boards, top or TABLE_ROWS)
    boards = [replace(board, rows=board.rows[:top]) for board in boards]
    output.json({"boards": boards})
    if csv_path:
        write(csv_path, boards_as_csv(boards))
    if markdown_path:
        write(markdown_path, boards_as_markdown(boards))


def _served_boards(terminal: Terminal, server: str, task: str | None, every_run: bool) -> list[Board]:
    from kernelcup.report.contests import show_phase

    with connect(server) as remote:
        public = remote.boards(task, every_run)
    show_phase(terminal, public.phase)
    if not public.boards:
        terminal.line("No run has been ranked yet.")
    return public.boards


@click.command()
@click.option(
    "--html", "html_path", type=flags.PATH, required=True, metavar="FILE", help="The page to write."
)
@flags.task_filter
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="N",
    help="How many entries of each board, whatever the page's size. By default, what fits in 5 MB.",
)
@click.option("--no-sources", is_flag=True, help="Leave the entries' sources out.")
@flags.store
def report(html_path: Path, task: str | None, top: int | None, no_sources: bool, store_path: Path) -> None:
    """Write the boards, their charts and their sources as one page that works offline."""
    from kernelcup.report.page import ABRIDGED, render_page

    output = Output(None, html_path)
    with Store(store_path) as store:
        html, is_abridged = render_page(store, task, top, with_sources=not no_sources)
    write(html_path, html)
    output.terminal.line(f"Wrote {html_path}.")
    if is_abridged:
        output.terminal.line(ABRIDGED, "dim")


def nothing_found(store: Store, what: str, task: str | None) -> str:
    others = [name for name in store.task_names() if task and name.casefold() != task.casefold()]
    return f"{store.path} has no {what}{f' of {task}' if task else ''}.{suggestion(task or '', others)}"
