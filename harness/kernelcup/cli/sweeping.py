"""Judging many entries."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import click
import msgspec

from kernelcup.api import Judge
from kernelcup.cli import flags
from kernelcup.cli.boards import scoreboard_of, warn_if_overtaken
from kernelcup.cli.invocation import Invocation, command
from kernelcup.cli.output import STANDARD_OUTPUT, writing
from kernelcup.formats.catalog import find_task
from kernelcup.formats.submissions import STANDARD_INPUT, Source, read_sources
from kernelcup.model.errors import InputError
from kernelcup.model.run import Run
from kernelcup.model.submission import now
from kernelcup.model.task import Task
from kernelcup.report.boards import show_boards
from kernelcup.report.sweeps import show_counts, summary_of
from kernelcup.report.terminal import Terminal, progress_bar
from kernelcup.results.contests import stored_rules
from kernelcup.results.rejudging import share_judgement
from kernelcup.sweep.summary import SweepCounts

TOP_ROWS = 5

again = click.option("--again", is_flag=True, help="Judge even what the store already has a result for.")


@command
@flags.task
@click.argument(
    "paths", nargs=-1, required=True, type=click.Path(exists=True, allow_dash=True, path_type=Path)
)
@flags.mode("test", "quick", "benchmark", "leaderboard")
@flags.author
@click.option(
    "--author-from-folder", is_flag=True, help="Each folder in a PATH is named for its entries' author."
)
@flags.scheduler
@again
@flags.judging
@flags.weak_sandbox
@flags.store
@flags.json
def sweep(
    call: Invocation, task: str | None, paths: tuple[Path, ...], author_from_folder: bool, again: bool
) -> None:
    """Judge files, folders of entries and JSON Lines of sources (- for standard input), on every GPU.

    A line's `task` key decides its task, else --task, else the entry's own directive.
    Results are saved as they finish, and the same command resumes an interrupted sweep.
    """
    problem = None if task is None else find_task(task, call.collections)
    sources = [STANDARD_INPUT if str(path) == "-" else path for path in paths]
    is_countable = all(path != STANDARD_INPUT and (path.is_file() or path.is_dir()) for path in sources)
    total = sum(1 for _ in read_sources(sources, author_from_folder)) if is_countable else None
    if total == 0:
        raise InputError(f"There are no entries in {', '.join(map(str, paths))}.")
    _sweep(call, problem, read_sources(sources, author_from_folder), total, again)


@command
@flags.task
@flags.scheduler
@again
@flags.judging
@flags.weak_sandbox
@flags.store
@flags.json
def rejudge(call: Invocation, task: str | None, again: bool) -> None:
    """Judge a task's stored entries by the task as it is now. Withdrawn ones are left out."""
    if task is None:
        raise click.UsageError("Give a task with --task.")
    problem = find_task(task, call.collections)
    store = call.existing_store()
    if not (standing := store.to_rejudge(problem.name)):
        raise InputError(f"{call.store_path} has no entries for {problem.name}.")
    stored = (store.load(run.id) for run in standing)
    submissions = (run.as_submission() for run in stored if run.entry.files)
    _sweep(call, problem, submissions, len(standing), again, partial(share_judgement, store, began=now()))
    warn_if_overtaken(store)
    if (rules := stored_rules(store)) and rules.versions.get(problem.name) not in (None, problem.version):
        Terminal(stderr=True).line(
            f"{rules.name} has another version of {problem.name}, so these runs do not count yet. "
            "Restart `serve` with the contest's file.",
            "yellow",
        )


def _sweep(
    call: Invocation,
    task: Task | None,
    sources: Iterable[Source],
    total: int | None,
    again: bool,
    on_run: Callable[[Run], None] = lambda run: None,
) -> None:
    options, output = call.options(), call.output()
    counts, started = SweepCounts(call.collections), time.monotonic()
    with (
        _json_stream(call.json_path, counts) as emit,
        progress_bar("Starting", estimate=True) as show,
        Judge(task, device=call.device, store=call.store_path, tasks=call.collections) as judge,
        contextlib.closing(judge.sweep(sources, options, scheduler=call.scheduler, again=again)) as runs,
    ):
        for run in runs:
            on_run(run)
            counts.add(run)
            emit(run)
            show(f"{run.name}: {run.verdict}", counts.entries, total)
    show_counts(output.terminal, counts, time.monotonic() - started)
    if counts.entries and task is None and not any(counted.version for counted in counts.tasks.values()):
        raise InputError("No entry names a task that was found. Give --task, or --tasks for their folder.")
    if len(counts.tasks) == 1:
        ((name, counted),) = counts.tasks.items()
        boards = scoreboard_of(call.store(), name).results().boards
        if boards := [board for board in boards if board.task_version == counted.version]:
            output.terminal.line()
            show_boards(output.terminal, boards, TOP_ROWS)


@contextlib.contextmanager
def _json_stream(path: Path | None, counts: SweepCounts) -> Iterator[Callable[[Run], object]]:
    """Writes run by run, so that none stays in memory.

    A sweep that ends early leaves what it has as whole JSON, and one that has nothing leaves the old file.
    """
    if path is None:
        yield lambda run: None
        return
    early_end: BaseException | None = None
    with writing(path) as stream:
        stream.write(b'{"results": [')
        try:
            yield lambda run: stream.write(
                (b",\n" if counts.entries > 1 else b"\n") + msgspec.json.encode(run)
            )
        except (KeyboardInterrupt, InputError) as error:
            if not counts.entries and path != STANDARD_OUTPUT:
                raise
            early_end = error
        summary = summary_of(counts)
        stream.write(b'\n], "summary": ' + msgspec.json.encode(summary) + b"}\n")
    if early_end:
        raise early_end
