"""A contest's standings, and a team's choice for its final."""

from pathlib import Path

import click
import msgspec

from kernelcup.cli import flags
from kernelcup.cli.arguments import connect
from kernelcup.cli.output import Output
from kernelcup.cli.records import changed_run
from kernelcup.contest.reading import read_contest
from kernelcup.contest.rules import Phase
from kernelcup.contest.scoreboard import Scoreboard
from kernelcup.report import text
from kernelcup.report.contests import show_copies, show_phase, show_standings
from kernelcup.report.terminal import Terminal
from kernelcup.results.store import Store


@click.command()
@click.argument("path", metavar="[CONTEST.yml]", type=flags.PATH, required=False)
@flags.server
@flags.collections
@flags.store
@flags.json
def standings(
    path: Path | None,
    server: str | None,
    collections: tuple[Path, ...],
    store_path: Path,
    json_path: Path | None,
) -> None:
    """Add up each team's points. A task gives the best score over the team's own, from 0 to 1.

    With the contest's file this is the organiser's view of the store, which no freeze stops.
    """
    output = Output(json_path, inputs=[path] if path else [])
    if server and not path:
        with connect(server) as remote:
            table = remote.standings()
        show_standings(output.terminal, table)
        show_phase(output.terminal, table.phase)
        output.json(table)
        return
    if server or not path:
        raise click.UsageError("Give either the contest's file or --server.")
    contest = read_contest(path, collections)
    with Store(store_path) as store:
        scoreboard = Scoreboard(contest, store)
        is_final = scoreboard.phase() is Phase.FINAL
        table = (scoreboard.public() if is_final else scoreboard.live()).standings
        copies, outdated = scoreboard.copies(), scoreboard.outdated_tasks()
    show_standings(output.terminal, table)
    _show_caveats(output.terminal, table.phase, outdated)
    show_copies(output.terminal, copies)
    output.json(msgspec.to_builtins(table) | {"identical": copies})


def _show_caveats(terminal: Terminal, phase: Phase, outdated_tasks: list[str]) -> None:
    if phase is Phase.FROZEN:
        terminal.line("These are live. The public boards are frozen, and do not show them.", "cyan")
    else:
        show_phase(terminal, phase)
    for task in outdated_tasks:
        terminal.line(f"Some entries count only for an earlier version of {task}: see `rejudge`.", "yellow")


@click.command()
@click.argument("run_id", metavar="ID", type=flags.WORDS)
@flags.server
@flags.store
def choose(run_id: str, server: str | None, store_path: Path) -> None:
    """Send this run's entry to its task's final, in place of the team's best."""
    run = changed_run(run_id, "choose", server, store_path)
    chosen = f"{run.name} ({run.id[: text.SHORT_ID]})"
    Output(None).terminal.line(f"{chosen} is the entry of {run.author} for the final of {run.task}.")
