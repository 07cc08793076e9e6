"""A contest's standings, and a team's choice for its final."""

from collections import Counter
from pathlib import Path

import click
import msgspec

from kernelcup.cli import flags
from kernelcup.cli.arguments import connect
from kernelcup.cli.boards import live_flag
from kernelcup.cli.output import Output
from kernelcup.cli.records import changed_run
from kernelcup.contest.reading import read_contest
from kernelcup.model.errors import InputError
from kernelcup.report import text
from kernelcup.report.boards import show_copies, show_notices, show_standings
from kernelcup.results.contests import Phase, stored_rules
from kernelcup.results.scoreboard import Scoreboard
from kernelcup.results.store import Store


@click.command()
@click.argument("path", metavar="[CONTEST.yml]", type=flags.PATH, required=False)
@live_flag
@flags.server
@flags.collections
@flags.store
@flags.json
def standings(
    path: Path | None,
    live: bool,
    server: str | None,
    collections: tuple[Path, ...],
    store_path: Path,
    json_path: Path | None,
) -> None:
    """Add up each team's points. A task gives the best score over the team's own, from 0 to 1.

    These are the public standings of the store's contest, or of a server's. With the contest's file they are
    the organiser's, which no freeze stops, and what needs attention is listed below them.
    """
    output = Output(json_path, inputs=[path] if path else [])
    if server and (path or live):
        raise click.UsageError("A server shows only its public standings.")
    if server:
        with connect(server) as remote:
            table = remote.standings()
        show_standings(output.terminal, table)
        show_notices(output.terminal, table.phase, table.notices)
        output.json(table)
        return
    contest = read_contest(path, collections) if path else None
    with Store(store_path) as store:
        if not (rules := contest.rules if contest else stored_rules(store)):
            raise InputError(f"{store_path} has no contest yet. Give the contest's file, or --server.")
        scoreboard = Scoreboard(store, rules)
        live = live or bool(contest and scoreboard.phase() is Phase.FROZEN)
        table = scoreboard.standings(live)
        copies = scoreboard.copies(contest.given_digests) if contest else []
        unjudged = Counter(run.task for run in scoreboard.counting.unjudged())
    show_standings(output.terminal, table)
    show_notices(output.terminal, table.phase, table.notices, live)
    for task, count in unjudged.items():
        entries = text.counted(count, "entry", "entries")
        output.terminal.line(
            f"The present version of {task} has not judged {entries}: see `rejudge`.", "yellow"
        )
    show_copies(output.terminal, copies)
    output.json(msgspec.to_builtins(table) | ({"identical": copies} if contest else {}))


@click.command()
@click.argument("run_id", metavar="ID", type=flags.WORDS)
@click.option("--undo", is_flag=True, help="Take the choice back, so that the team's best goes.")
@flags.server
@flags.store
def choose(run_id: str, undo: bool, server: str | None, store_path: Path) -> None:
    """Send this run's entry to its task's final, in place of the team's best."""
    run = changed_run(run_id, "unchoose" if undo else "choose", server, store_path)
    chosen = f"{run.name} ({run.id[: text.SHORT_ID]}) is {'no longer ' * undo}"
    Output(None).terminal.line(f"{chosen}the choice of {run.author} for the final of {run.task}.")
