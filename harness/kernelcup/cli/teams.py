"""Who may send entries."""

from pathlib import Path

import click

from kernelcup.cli import flags
from kernelcup.cli.arguments import existing_store
from kernelcup.cli.boards import warn_if_overtaken
from kernelcup.cli.output import Output
from kernelcup.contest.roster import Roster
from kernelcup.report import text
from kernelcup.report.terminal import Grid
from kernelcup.results.store import Store

name = click.argument("name", type=flags.WORDS)


@click.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True, type=flags.WORDS)
@click.option("--team", type=flags.WORDS, metavar="TEAM", help="By default, each is a team of one.")
@click.option("--organiser", is_flag=True, help="Sees every run and the queue, and is on no board.")
@flags.store
@flags.json
def invite(
    names: tuple[str, ...], team: str | None, organiser: bool, store_path: Path, json_path: Path | None
) -> None:
    """Give each person a token for the server, which may be running. A name that is known gets another."""
    output = Output(json_path)
    with Store(store_path, writing=True) as store:
        invited = Roster(store).invite(list(names), team, organiser)
    output.terminal.table(Grid(["name", "team", "token"], [[i.name, i.team, i.token] for i in invited]))
    output.terminal.line("The store keeps only hashes, so these tokens cannot be shown again.", "dim")
    output.json({"invited": invited})


@click.command()
@name
@flags.store
def revoke(name: str, store_path: Path) -> None:
    """End every token of a person or a team, at once. Their runs stay, and `invite` gives a new token."""
    with existing_store(store_path) as store:
        count = Roster(store).revoke(name)
    Output(None).terminal.line(f"Revoked {text.counted(count, 'token')}.")


@click.command()
@name
@click.option("--reason", required=True, type=flags.WORDS, help="The team is told it.")
@flags.store
def ban(name: str, reason: str, store_path: Path) -> None:
    """Take a team, or a person's team, out of the contest's results, and refuse its entries."""
    if not reason:
        raise click.UsageError("The reason cannot be empty.")
    with existing_store(store_path) as store:
        team = Roster(store).ban(name, reason)
        warn_if_overtaken(store)
    Output(None).terminal.line(f"Banned {team.name}. Its runs are kept, and `unban` brings them back.")


@click.command()
@name
@flags.store
def unban(name: str, store_path: Path) -> None:
    """Lift a team's ban. Its runs count again."""
    with existing_store(store_path) as store:
        team = Roster(store).ban(name, None)
        warn_if_overtaken(store)
    Output(None).terminal.line(f"{team.name} takes part again.")
