"""Judging one entry, and comparing two."""

import re
import sys
from functools import partial
from pathlib import Path

import click
from msgspec.structs import replace

from kernelcup.api import Judge, UnsavedRun
from kernelcup.cli import flags
from kernelcup.cli.boards import show_standing
from kernelcup.cli.invocation import Invocation, command, invoked, typed_command
from kernelcup.cli.output import made_folder
from kernelcup.formats.catalog import find_hinted, find_task
from kernelcup.formats.entries import read_entry
from kernelcup.model.entry import Entry
from kernelcup.model.run import Mode
from kernelcup.model.task import Task
from kernelcup.report.comparisons import show_comparison
from kernelcup.workbench.foreground import debug_entry
from kernelcup.workbench.watching import watch_entry


@invoked
def judge_one(
    call: Invocation,
    task: str | None,
    sub: Path,
    trace: Path | None,
    watch: bool,
    dump: Path | None,
    debug: bool,
    wrap: str | None,
) -> None:
    if watch + debug + (wrap is not None) > 1:
        raise click.UsageError("Give only one of --watch, --debug and --wrap.")
    options, entry = call.options(typed_command()), read_entry(sub)
    problem, output = _chosen_task(call, task, entry.task_hint), call.output(trace)
    if debug or wrap is not None:
        if call.json_path or trace or dump:
            raise click.UsageError(
                "--debug and --wrap make no run, so there is no JSON, trace or dump of one."
            )
        debug_entry(problem, entry, options, call.device, wrap)
    if dump:
        options = replace(options, dump_folder=str(made_folder(dump)))
    show = partial(output.present, trace=trace)
    if watch:
        judge = call.enter_context(Judge(problem, device=call.device, store=call.store_path))
        watch_entry(judge, sub, entry, options, output.terminal, show)
    try:
        with call.judge(problem) as judge:
            run = judge.run(entry, options)
    except UnsavedRun as unsaved:
        show(unsaved.run)
        raise
    show(run)
    if run.mode is Mode.LEADERBOARD:
        show_standing(output.terminal, run, call.store())
    sys.exit(run.verdict.exit_code)


@command
@click.argument("unflagged", metavar="[OLD NEW]", type=flags.PATH, nargs=-1)
@flags.task
@click.option(
    "--sub", "subs", type=flags.PATH, multiple=True, help="Give it twice: the old entry, then the new."
)
@flags.alterations
@flags.judging
@flags.store
@flags.json
def compare(call: Invocation, task: str | None, subs: tuple[Path, ...], unflagged: tuple[Path, ...]) -> None:
    """Time two entries in turns on one device, and give the new one's time over the old one's.

    Each is a path, or the id of a stored run.
    """
    if len(subs := subs + unflagged) != 2:
        raise click.UsageError("Give --sub twice: the old entry, then the new.")
    options = call.options(typed_command())
    old, new = (_from_path_or_store(call, sub) for sub in subs)
    problem, output = _chosen_task(call, task, new.task_hint or old.task_hint), call.output()
    with call.judge(problem) as judge:
        comparison = judge.compare(old, new, options)
    show_comparison(output.terminal, comparison)
    output.json(comparison)
    codes = {comparison.old.verdict.exit_code, comparison.new.verdict.exit_code}
    sys.exit(min(codes - {0}, default=0))


def _chosen_task(call: Invocation, name: str | None, hint: str | None) -> Task:
    return find_hinted(hint, call.collections) if name is None else find_task(name, call.collections, hint)


def _from_path_or_store(call: Invocation, sub: Path) -> Entry:
    if sub.exists() or not re.fullmatch(r"[0-9a-fA-F]+", str(sub)):
        return read_entry(sub)
    run = call.store().load(str(sub))
    return replace(run.entry, task_hint=run.task)
