"""The entry point, and the table of commands."""

import importlib
import io
import sys
from typing import Any

import click
from click.core import ParameterSource

from kernelcup.cli import flags
from kernelcup.formats.text import INPUTS
from kernelcup.model import VERSION
from kernelcup.model.errors import InputError, suggestion

COMMANDS = {
    "tasks": ("catalog", "List the tasks, or describe one."),
    "starter": ("catalog", "Write a working entry to start from."),
    "new": ("tasks", "Write a small working task to start from."),
    "check": ("checking", "Check a function against its reference, and time both."),
    "check-task": ("tasks", "Prove a task sound."),
    "compare": ("judging", "Time two entries side by side."),
    "sweep": ("sweeping", "Judge many entries."),
    "rejudge": ("sweeping", "Judge stored entries again, after a task has changed."),
    "gate": ("gating", "Judge what a git branch changed."),
    "leaderboard": ("boards", "Show each task's board."),
    "report": ("boards", "Write the boards as one web page."),
    "history": ("records", "List stored runs."),
    "show": ("records", "Show a stored run, with its source."),
    "diff": ("records", "Show what changed between two stored runs."),
    "withdraw": ("records", "Take a run off its board."),
    "reinstate": ("records", "Put a withdrawn run back on its board."),
    "export": ("transfer", "Write stored runs as JSON Lines."),
    "import": ("transfer", "Add exported runs to the store."),
    "backup": ("transfer", "Copy the store, even while a server runs."),
    "serve": ("organising", "Run a contest's server and its site."),
    "invite": ("contests", "Give people their tokens."),
    "revoke": ("contests", "End someone's tokens."),
    "ban": ("contests", "Take a team out of a contest."),
    "unban": ("contests", "Let a team back in."),
    "standings": ("contests", "Show a contest's points over all its tasks."),
    "choose": ("contests", "Choose a team's entry for the final."),
    "finals": ("organising", "Judge a contest's final, and publish it."),
    "doctor": ("doctor", "Show what this machine can do."),
}
USAGE_ERROR, INTERRUPTED = 2, 130


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            ctx.fail(f"There is no command '{cmd_name}'.{suggestion(cmd_name, COMMANDS)}")
        module = importlib.import_module(f"kernelcup.cli.{COMMANDS[cmd_name][0]}")
        return next(c for c in vars(module).values() if isinstance(c, click.Command) and c.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            from kernelcup.report.text import printable

            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(USAGE_ERROR)
        except ModuleNotFoundError as error:
            advice = (
                "The client package has only the commands that take --server. `pip install .` adds the rest."
            )
            click.echo(f"Error: This needs {error.name}, which is not installed. {advice}", err=True)
            ctx.exit(USAGE_ERROR)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(INTERRUPTED)


@click.group(
    cls=Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]}
)
@flags.task
@click.option("--sub", type=flags.PATH, help="A file, a folder, FILE.py:FUNCTION or a FlashInfer solution.")
@flags.mode("test", "quick", "benchmark", "leaderboard", "profile")
@flags.author
@flags.alterations
@click.option("--trace", type=flags.PATH, help="Where a profile's trace for Perfetto goes.")
@flags.workbench
@flags.server
@flags.judging
@flags.store
@flags.json
@click.version_option(VERSION, message="kernelcup %(version)s")
@click.pass_context
def kernelcup(ctx: click.Context, /, **given: Any) -> None:
    """Check a GPU kernel against a task's reference, time it and rank it.

    \b
    Exit codes: 0 accepted, 1 rejected, 2 wrong usage, 3 no judgement.
    """
    if name := ctx.invoked_subcommand:
        _hand_down(ctx, name)
    elif given["sub"] is None:
        raise click.UsageError("Give an entry with --sub, or a command.")
    elif given["server"]:
        from kernelcup.cli.remote import judge_remotely

        judge_remotely(_typed(ctx), given)
    else:
        from kernelcup.cli.judging import judge_one

        judge_one(**given)


def _typed(ctx: click.Context) -> list[click.Parameter]:
    return [
        p for p in ctx.command.params if ctx.get_parameter_source(str(p.name)) is ParameterSource.COMMANDLINE
    ]


def _hand_down(ctx: click.Context, name: str) -> None:
    """A flag means the same before a command as after it."""
    assert isinstance(ctx.command, Commands)
    accepted = {parameter.name for parameter in ctx.command.get_command(ctx, name).params}
    typed = _typed(ctx)
    for parameter in (parameter for parameter in typed if parameter.name not in accepted):
        raise click.UsageError(f"`{name}` does not take {parameter.opts[0]} here.")
    ctx.default_map = {name: {parameter.name: ctx.params[str(parameter.name)] for parameter in typed}}


def main() -> None:
    INPUTS.is_kept = True
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    kernelcup()
