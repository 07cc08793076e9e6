"""Judging one entry, and comparing two."""

import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from kernelcup.api import Judge, UnsavedRun
from kernelcup.cli import flags
from kernelcup.cli.arguments import choose_task, make_options, typed_command
from kernelcup.cli.boards import show_standing
from kernelcup.cli.output import Output, made_folder
from kernelcup.cli.verdicts import present
from kernelcup.cli.workbench import Saves, debug_entry, watch_entry
from kernelcup.formats.entries import read_entry
from kernelcup.model.entry import Entry
from kernelcup.model.run import Mode
from kernelcup.report.comparisons import show_comparison
from kernelcup.report.terminal import judging_progress
from kernelcup.results.store import Store


def judge_one(
    task: str | None,
    collections: tuple[Path, ...],
    sub: Path,
    trace: Path | None,
    device: str,
    store_path: Path,
    json_path: Path | None,
    watch: bool,
    dump: Path | None,
    debug: bool,
    wrap: str | None,
    **given: Any,
) -> None:
    if watch + debug + (wrap is not None) > 1:
        raise click.UsageError("Give only one of --watch, --debug and --wrap.")
    options, entry = make_options(command=typed_command(), **given), read_entry(sub)
    problem, output = choose_task(task, collections, entry.task_hint), Output(json_path, trace)
    if debug or wrap is not None:
        if json_path or trace or dump:
            raise click.UsageError(
                "--debug and --wrap make no run, so there is no JSON, trace or dump of one."
            )
        debug_entry(problem, entry, options, device, wrap)
    if dump:
        options = replace(options, dump_folder=str(made_folder(dump)))
    show = partial(present, output, trace=trace)
    with Judge(problem, device=device, store=store_path) as judge:
        if watch:
            watch_entry(judge, Saves(sub, entry), options, output.terminal, show)
        try:
            with judging_progress() as on_progress:
                run = judge.submit(entry, options, on_progress=on_progress).result()
        except UnsavedRun as unsaved:
            show(unsaved.run)
            raise
    show(run)
    if run.mode is Mode.LEADERBOARD:
        show_standing(output.terminal, run, store_path)
    sys.exit(run.verdict.exit_code)


@click.command()
@click.argument("unflagged", metavar="[OLD NEW]", type=flags.PATH, nargs=-1)
@flags.task
@click.option(
    "--sub", "subs", type=flags.PATH, multiple=True, help="Give it twice: the old entry, then the new."
)
@flags.alterations
@flags.judging
@flags.store
@flags.json
def compare(
    task: str | None,
    collections: tuple[Path, ...],
    subs: tuple[Path, ...],
    unflagged: tuple[Path, ...],
    device: str,
    store_path: Path,
    json_path: Path | None,
    **given: Any,
) -> None:
    """Time two entries in turns on one device, and give the new one's time over the old one's.

    Each is a path, or the id of a stored run.
    """
    if len(subs := subs + unflagged) != 2:
        raise click.UsageError("Give --sub twice: the old entry, then the new.")
    options = make_options(command=typed_command(), **given)
    old, new = (_from_path_or_store(sub, store_path) for sub in subs)
    problem, output = choose_task(task, collections, new.task_hint or old.task_hint), Output(json_path)
    with (
        judging_progress() as show,
        Judge(problem, device=device, store=store_path, on_progress=show) as judge,
    ):
        comparison = judge.compare(old, new, options)
    show_comparison(output.terminal, comparison)
    output.json(comparison)
    codes = {comparison.old.verdict.exit_code, comparison.new.verdict.exit_code}
    sys.exit(min(codes - {0}, default=0))


def _from_path_or_store(sub: Path, store_path: Path) -> Entry:
    if sub.exists() or not re.fullmatch(r"[0-9a-fA-F]+", str(sub)):
        return read_entry(sub)
    with Store(store_path) as store:
        run = store.load(str(sub))
    return replace(run.entry, task_hint=run.task)
