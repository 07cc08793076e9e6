"""What tasks there are, and how to start on one."""

from pathlib import Path
from typing import Any

import click
import msgspec

from kernelcup.cli import flags
from kernelcup.cli.invocation import Invocation, command
from kernelcup.cli.output import STANDARD_OUTPUT, write
from kernelcup.formats.catalog import Listing, bundled_tasks, default_collections, find_task, visible_tasks
from kernelcup.formats.entries import read_entry
from kernelcup.formats.gpumode.folders import TASK_FILE
from kernelcup.formats.kernelbench.problems import split_settings
from kernelcup.formats.statements import TaskStatement, statement_of
from kernelcup.formats.uploads import checked_entry
from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.report.statements import show_statement
from kernelcup.report.terminal import Grid, Terminal

LANGUAGES = ("cute", "cutile", "helion", "tilelang")


@command
@click.argument("given", metavar="[TASK | FOLDER...]", nargs=-1)
@flags.collections
@flags.server
@flags.json
def tasks(call: Invocation, given: tuple[str, ...]) -> None:
    """List the bundled tasks and those in ./tasks, or those in a folder of problems or a dataset.

    For one task, show its description, its shapes and its tolerance.
    """
    output, statement = call.output(), None
    if call.server and len(given) > 1:
        raise click.UsageError("Give one task, or none.")
    if len(given) == 1 and (call.server or not Path(split_settings(given[0])[0]).is_dir()):
        statement = _statement(call, given[0])
        described = [_row(statement)]
    elif call.server:
        described = [_row(statement) for statement in call.connect().statements()]
    else:
        listings = visible_tasks([*map(Path, given)] or [*call.collections, *default_collections()])
        described = [_describe(listing) for listing in listings]
        if len(given) == 1 and Path(given[0], TASK_FILE).is_file() and described[0]["version"]:
            statement = statement_of(listings[0].read())
    if statement:
        show_statement(output.terminal, statement)
    else:
        rows = [
            [task["name"], str(task["tests"]), str(task["benchmarks"]), task["summary"]] for task in described
        ]
        output.terminal.table(Grid(["task", ">tests", ">benchmarks", ""], rows))
    output.json({"tasks": described} | (msgspec.to_builtins(statement) if statement else {}))


def _describe(listing: Listing) -> dict[str, Any]:
    known = {"name": listing.name, "path": str(listing.path)}
    try:
        task = listing.read()
    except InputError as error:
        return known | {"version": None, "tests": 0, "benchmarks": 0, "summary": f"Cannot be read: {error}"}
    return _row(statement_of(task)) | known


def _row(task: TaskStatement) -> dict[str, Any]:
    counts = {"tests": len(task.tests), "benchmarks": len(task.benchmarks)}
    return {"name": task.name, "path": None, "version": task.version, **counts, "summary": task.summary}


def _statement(call: Invocation, task: str) -> TaskStatement:
    if not call.server:
        return statement_of(find_task(task, call.collections))
    return call.connect().statement(task)


@command
@click.argument("task")
@click.argument("path", metavar="[PATH]", type=flags.PATH, default=Path())
@click.option("--language", type=click.Choice(LANGUAGES), help="Write the starter in this kernel language.")
@flags.collections
@flags.server
def starter(call: Invocation, task: str, path: Path, language: str | None) -> None:
    """Write a working entry to start from: by default submission.py, or with - to standard output."""
    statement = _statement(call, task)
    if (entry := _starter_in(language, statement.name) if language else statement.starter) is None:
        raise InputError(f"{statement.name} has neither a starter nor a baseline.")
    files = checked_entry(entry).files
    if len(files) > 1 and path == STANDARD_OUTPUT:
        raise InputError(f"The starter of {statement.name} has several files. Give a folder.")
    if len(files) > 1:
        targets = {path / name: source for name, source in files.items()}
    else:
        path = path / "submission.py" if path.is_dir() else path
        targets = {path: next(iter(files.values()))}
    for target in targets:
        if target != STANDARD_OUTPUT and target.is_file():
            raise InputError(f"{target} exists already, and was left as it is.")
    for target, source in targets.items():
        write(target, source)
    if path != STANDARD_OUTPUT:
        judging = f"kernelcup --task {task} --sub {path}{f' --server {call.server}' if call.server else ''}"
        Terminal().line(f"Wrote {path}. To judge it: {judging}")


def _starter_in(language: str, task: str) -> Entry:
    found = {
        path.parent.name: path for path in bundled_tasks().parent.glob(f"reference/*/starter_{language}.py")
    }
    if task not in found:
        raise InputError(f"{task} has no starter in {language}. These tasks have one: {', '.join(found)}.")
    return read_entry(found[task])
