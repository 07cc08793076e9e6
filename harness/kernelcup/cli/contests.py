"""A contest's people and standings, and a team's choice for its final."""

from collections import Counter
from pathlib import Path

import click
import msgspec

from kernelcup.cli import flags
from kernelcup.cli.boards import live_flag, warn_if_overtaken
from kernelcup.cli.invocation import Invocation, command
from kernelcup.cli.records import changed_run
from kernelcup.contest.reading import read_contest
from kernelcup.contest.roster import Roster
from kernelcup.model.errors import InputError
from kernelcup.report import text
from kernelcup.report.boards import show_copies, show_notices, show_standings
from kernelcup.report.terminal import Grid, Terminal
from kernelcup.results.contests import Phase, stored_rules
from kernelcup.results.scoreboard import Scoreboard


@command
@click.argument("path", metavar="[CONTEST.yml]", type=flags.PATH, required=False)
@live_flag
@flags.server
@flags.collections
@flags.store
@flags.json
def standings(call: Invocation, path: Path | None, live: bool) -> None:
    """Add up each team's points. A task gives the best score over the team's own, from 0 to 1.

    These are the public standings of the store's contest, or of a server's. With the contest's file they are
    the organiser's, which no freeze stops, and what needs attention is listed below them.
    """
    output = call.output(inputs=[path] if path else [])
    if call.server and (path or live):
        raise click.UsageError("A server shows only its public standings.")
    if call.server:
        table = call.connect().standings()
        show_standings(output.terminal, table)
        show_notices(output.terminal, table.phase, table.notices)
        output.json(table)
        return
    contest = read_contest(path, call.collections) if path else None
    store = call.store()
    if not (rules := contest.rules if contest else stored_rules(store)):
        raise InputError(f"{call.store_path} has no contest yet. Give the contest's file, or --server.")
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


@command
@click.argument("run_id", metavar="ID", type=flags.WORDS)
@click.option("--undo", is_flag=True, help="Take the choice back, so that the team's best goes.")
@flags.server
@flags.store
def choose(call: Invocation, run_id: str, undo: bool) -> None:
    """Send this run's entry to its task's final, in place of the team's best."""
    run = changed_run(call, run_id, "unchoose" if undo else "choose")
    chosen = f"{run.name} ({run.id[: text.SHORT_ID]}) is {'no longer ' * undo}"
    Terminal().line(f"{chosen}the choice of {run.author} for the final of {run.task}.")


@command
@click.argument("names", metavar="NAME...", nargs=-1, required=True, type=flags.WORDS)
@click.option("--team", type=flags.WORDS, metavar="TEAM", help="By default, each is a team of one.")
@click.option("--organiser", is_flag=True, help="Sees every run and the queue, and is on no board.")
@flags.store
@flags.json
def invite(call: Invocation, names: tuple[str, ...], team: str | None, organiser: bool) -> None:
    """Give each person a token for the server, which may be running. A name that is known gets another."""
    output = call.output()
    invited = Roster(call.store(writing=True)).invite(list(names), team, organiser)
    output.terminal.table(Grid(["name", "team", "token"], [[i.name, i.team, i.token] for i in invited]))
    output.terminal.line("The store keeps only hashes, so these tokens cannot be shown again.", "dim")
    output.json({"invited": invited})


@command
@click.argument("name", type=flags.WORDS)
@flags.store
def revoke(call: Invocation, name: str) -> None:
    """End every token of a person or a team, at once. Their runs stay, and `invite` gives a new token."""
    count = Roster(call.existing_store()).revoke(name)
    Terminal().line(f"Revoked {text.counted(count, 'token')}.")


@command
@click.argument("name", type=flags.WORDS)
@click.option("--reason", required=True, type=flags.WORDS, help="The team is told it.")
@flags.store
def ban(call: Invocation, name: str, reason: str) -> None:
    """Take a team, or a person's team, out of the contest's results, and refuse its entries."""
    if not reason:
        raise click.UsageError("The reason cannot be empty.")
    store = call.existing_store()
    team = Roster(store).ban(name, reason)
    warn_if_overtaken(store)
    Terminal().line(f"Banned {team.name}. Its runs are kept, and `unban` brings them back.")


@command
@click.argument("name", type=flags.WORDS)
@flags.store
def unban(call: Invocation, name: str) -> None:
    """Lift a team's ban. Its runs count again."""
    store = call.existing_store()
    team = Roster(store).ban(name, None)
    warn_if_overtaken(store)
    Terminal().line(f"{team.name} takes part again.")
