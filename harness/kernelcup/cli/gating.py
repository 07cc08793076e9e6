"""Gating a pull request."""

import os
import secrets
import sys
from pathlib import Path

import click
from msgspec.structs import replace

from kernelcup.cli import flags
from kernelcup.cli.invocation import Invocation, command
from kernelcup.cli.output import write
from kernelcup.gate.checks import Check, Gatekeeper
from kernelcup.gate.review import exit_code, record_of, review
from kernelcup.gate.shifts import DEFAULT_THRESHOLD
from kernelcup.gate.snapshots import Repository
from kernelcup.report import text
from kernelcup.report.gate import annotations, checks_as_junit, checks_as_markdown, show_checks
from kernelcup.report.terminal import Terminal


@command
@click.option("--base", metavar="GIT_REF", help="What the change would be merged into.")
@click.option("--all", "every_entry", is_flag=True, help="Judge unchanged entries too, and save the runs.")
@click.option(
    "--threshold",
    type=flags.Amount(0, 1e6),
    default=100 * DEFAULT_THRESHOLD,
    metavar="PERCENT",
    help="By default, 3.",
)
@click.option("--allow-unverified", is_flag=True, help="Pass what this machine cannot verify.")
@click.option("--summary", type=flags.PATH, metavar="FILE.md", help="Write a summary in Markdown.")
@click.option("--junit", type=flags.PATH, metavar="FILE.xml", help="Write a JUnit report.")
@flags.collections
@flags.judging
@flags.store
@flags.json
def gate(
    call: Invocation,
    base: str | None,
    every_entry: bool,
    threshold: float,
    allow_unverified: bool,
    summary: Path | None,
    junit: Path | None,
) -> None:
    """Fail if an entry that changed since the merge base is rejected, or is clearly slower than before.

    With --all, judge every entry and declared function, and save each run with its commit for `report`.
    """
    if base is None and not every_entry:
        raise click.UsageError("Give --base, the branch that the change would be merged into, or --all.")
    output, repository = call.output(summary, junit), Repository(Path.cwd())
    commit = repository.head() if every_entry else None
    checks: list[Check] = []
    base = "HEAD" if base is None else base
    store = call.store(writing=True) if commit else None
    with call.judge() as judge:
        gatekeeper = Gatekeeper(judge, call.options(), threshold / 100)
        for check in review(repository, base, gatekeeper, call.collections, every_entry):
            if store and commit and (run := record_of(check, commit, checks)):
                store.save(run)
                check = replace(check, run=run)
            checks.append(check)
    code = exit_code(checks, allow_unverified)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        _show_on_github(output.terminal, checks, code)
    else:
        show_checks(output.terminal, checks, code)
    if commit and (saved := sum(check.run is not None for check in checks)):
        output.terminal.line(
            f"Saved {text.counted(saved, 'run')} of {commit.name} in {call.store_path}.", "dim"
        )
    if summary:
        write(summary, checks_as_markdown(checks, code))
    if junit:
        write(junit, checks_as_junit(checks, allow_unverified))
    output.json({"passed": code == 0, "checks": checks})
    sys.exit(code)


def _show_on_github(terminal: Terminal, checks: list[Check], code: int) -> None:
    # An entry's words in the log would otherwise be obeyed as workflow commands.
    token = secrets.token_hex(16)
    terminal.line(f"::stop-commands::{token}")
    show_checks(terminal, checks, code)
    terminal.line(f"::{token}::")
    for annotation in annotations(checks):
        terminal.line(annotation)
