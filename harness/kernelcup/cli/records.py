"""Single stored runs."""

import click
import msgspec

from kernelcup.cli import flags
from kernelcup.cli.boards import nothing_found, warn_if_overtaken
from kernelcup.cli.invocation import Invocation, command
from kernelcup.model.run import Run
from kernelcup.report import text
from kernelcup.report.boards import history_grid
from kernelcup.report.comparisons import show_comparison, show_source_diff, source_diff
from kernelcup.report.runs import show_record
from kernelcup.report.terminal import Terminal
from kernelcup.results.compare import compare_runs
from kernelcup.results.contests import stored_rules
from kernelcup.results.counting import Change, Counting


@command
@flags.task_filter
@click.option(
    "--author", type=flags.WORDS, metavar="NAME", help="Only this author, or this team with its members."
)
@click.option("--limit", type=click.IntRange(1, 1 << 40), default=100, metavar="N", help="By default, 100.")
@flags.server
@flags.store
@flags.json
def history(call: Invocation, task: str | None, author: str | None, limit: int) -> None:
    """List stored runs, rejected ones too, the newest first. A server lists your team's."""
    output = call.output()
    if call.server:
        if not (runs := call.connect().history(task, author, limit + 1)):
            output.terminal.line("The server has no such runs of your team.")
    else:
        store = call.store()
        if not (runs := Counting(store, stored_rules(store)).listing(task, author, limit + 1)):
            output.terminal.line(nothing_found(store, f"runs by {author}" if author else "runs", task))
    if runs:
        output.terminal.table(history_grid(runs[:limit]))
    if len(runs) > limit:
        output.terminal.line("and older ones (see --limit)", "dim")
    output.json({"runs": runs[:limit]})


@command
@click.argument("run_id", metavar="ID", type=flags.WORDS)
@flags.server
@flags.store
@flags.json
def show(call: Invocation, run_id: str) -> None:
    """Show a stored run, with its source. The first digits of an id are enough."""
    output = call.output()
    if call.server:
        stored = call.connect().record(run_id)
    else:
        store = call.store()
        stored = Counting(store, stored_rules(store)).record(run_id)
    show_record(output.terminal, stored)
    output.json(
        msgspec.to_builtins(stored.run) | {"withdrawn": stored.withdrawn, "excluded": stored.excluded}
    )


@command
@click.argument("old_id", metavar="OLD", type=flags.WORDS)
@click.argument("new_id", metavar="NEW", type=flags.WORDS)
@flags.store
@flags.json
def diff(call: Invocation, old_id: str, new_id: str) -> None:
    """Show how the source changed between two stored runs, and how each case's time did."""
    output, store = call.output(), call.store()
    comparison = compare_runs(store.load(old_id), store.load(new_id))
    lines = source_diff(comparison.old.entry, comparison.new.entry)
    show_source_diff(output.terminal, lines)
    output.terminal.line()
    show_comparison(output.terminal, comparison)
    output.json(msgspec.to_builtins(comparison) | {"diff": lines})


@command
@click.argument("run_id", metavar="ID", type=flags.WORDS)
@click.option("--reason", required=True, type=flags.WORDS, help="Kept with the run, for anyone who asks.")
@flags.server
@flags.store
def withdraw(call: Invocation, run_id: str, reason: str) -> None:
    """Take a run off its board. It stays in the store, with the reason."""
    _confirm("Withdrew", changed_run(call, run_id, "withdraw", reason))


@command
@click.argument("run_id", metavar="ID", type=flags.WORDS)
@flags.server
@flags.store
def reinstate(call: Invocation, run_id: str) -> None:
    """Put a withdrawn run back on its board, with the time at which it was submitted."""
    _confirm("Reinstated", changed_run(call, run_id, "reinstate"))


def changed_run(call: Invocation, run_id: str, change: Change, reason: str = "") -> Run:
    if call.server:
        return call.connect().change(run_id, change, reason).run
    store = call.existing_store()
    run = store.load(run_id)
    Counting(store, stored_rules(store)).change(run, change, reason)
    warn_if_overtaken(store)
    return run


def _confirm(verb: str, run: Run) -> None:
    Terminal().line(f"{verb} {run.id[: text.SHORT_ID]}: {run.name} by {run.author}.")
