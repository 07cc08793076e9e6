"""The boards, in the terminal and as a page."""

from pathlib import Path

import click
from msgspec.structs import replace

from kernelcup.cli import flags
from kernelcup.cli.invocation import Invocation, command
from kernelcup.cli.output import STANDARD_OUTPUT, write
from kernelcup.model.errors import InputError, suggestion
from kernelcup.model.run import Run
from kernelcup.report import text
from kernelcup.report.boards import boards_as_csv, boards_as_markdown, phase_note, show_boards, show_notices
from kernelcup.report.runs import placing
from kernelcup.report.terminal import Terminal
from kernelcup.results.contests import published_final, stored_rules
from kernelcup.results.paging import page_of
from kernelcup.results.scoreboard import Scoreboard
from kernelcup.results.store import Store

TABLE_ROWS = 20

live_flag = click.option(
    "--live",
    is_flag=True,
    help="The organiser's view: all that is judged on the public cases, with no freeze.",
)
ignore_contest_flag = click.option(
    "--ignore-contest", is_flag=True, help="Rank as if the store had no contest, no teams and no bans."
)


@command
@flags.task_filter
@click.option("--all", "every_run", is_flag=True, help="Every run that counts, not only each author's best.")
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
@live_flag
@ignore_contest_flag
@flags.server
@flags.store
@flags.json
def leaderboard(
    call: Invocation,
    task: str | None,
    every_run: bool,
    top: int | None,
    csv_path: Path | None,
    markdown_path: Path | None,
    live: bool,
    ignore_contest: bool,
) -> None:
    """Show each board: one task version, on one model of device, by one timing method.

    The store of a contest shows the same boards as its site.
    """
    output = call.output(csv_path, markdown_path)
    if call.server and (live or ignore_contest):
        raise click.UsageError("A server shows only its public boards.")
    if call.server:
        served = call.connect().boards(task, every_run)
        boards, phase, notices = served.boards, served.phase, served.notices
        nothing = "No run has been ranked yet."
    else:
        store = call.store()
        scoreboard = scoreboard_of(store, task, ignore_contest)
        results, notices = scoreboard.results(live), scoreboard.notices(live)
        boards = [page_of(scoreboard, board, every_run, live)[0] for board in results.boards]
        phase, nothing = results.phase, "" if boards else nothing_found(store, "ranked runs", task)
        if not boards and store.history(task, limit=1):
            nothing = f"No ranked run{f' of {task}' if task else ''} counts here. `history` says why."
    show_notices(output.terminal, phase, notices, live)
    if not boards and not notices:
        output.terminal.line(nothing)
    if STANDARD_OUTPUT not in (call.json_path, csv_path, markdown_path):
        show_boards(output.terminal, boards, top or TABLE_ROWS)
    boards = [replace(board, rows=board.rows[:top]) for board in boards]
    output.json({"boards": boards, "phase": phase, "notices": notices})
    notices = phase_note(phase, notices, live) + notices
    if csv_path:
        write(csv_path, boards_as_csv(boards, notices))
    if markdown_path:
        write(markdown_path, boards_as_markdown(boards, notices))


@command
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
@live_flag
@ignore_contest_flag
@flags.store
def report(
    call: Invocation,
    html_path: Path,
    task: str | None,
    top: int | None,
    no_sources: bool,
    live: bool,
    ignore_contest: bool,
) -> None:
    """Write the boards, their charts and their sources as one page that works offline.

    For a contest it is the archive, with the standings. Without --live it holds only what the public may see.
    """
    from kernelcup.report.page import ABRIDGED, render_page

    store = call.existing_store(writing=False)
    output = call.output(html_path)
    if task and not store.history(task, limit=1):
        raise InputError(nothing_found(store, "runs", task))
    scoreboard = scoreboard_of(store, task, ignore_contest)
    html, is_abridged = render_page(scoreboard, live, top, not no_sources, with_standings=task is None)
    write(html_path, html)
    output.terminal.line(f"Wrote {html_path}.")
    if is_abridged:
        output.terminal.line(ABRIDGED, "dim")


def scoreboard_of(store: Store, task: str | None = None, ignore_contest: bool = False) -> Scoreboard:
    return Scoreboard(
        store, None if ignore_contest else stored_rules(store), task, with_teams=not ignore_contest
    )


def show_standing(terminal: Terminal, run: Run, store: Store) -> None:
    scoreboard = scoreboard_of(store, run.task)
    results, excluded = scoreboard.results(), scoreboard.counting.exclusion(run.id)
    place = placing(run, scoreboard.team_name(run.author), results.boards, results.phase, excluded)
    terminal.line(f"Saved as {run.id[: text.SHORT_ID]}. {place}")


def warn_if_overtaken(store: Store) -> None:
    """Tells whoever has just changed the store what that has done to a published final."""
    if (rules := stored_rules(store)) and published_final(store, rules):
        for notice in Scoreboard(store, rules).notices():
            Terminal(stderr=True).line(notice, "bold yellow")


def nothing_found(store: Store, what: str, task: str | None) -> str:
    others = [name for name in store.task_names() if task and name.casefold() != task.casefold()]
    return f"{store.path} has no {what}{f' of {task}' if task else ''}.{suggestion(task or '', others)}"
