"""Moving runs between stores, and to FlashInfer and KernelBench."""

from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from kernelcup.cli import flags
from kernelcup.cli.invocation import Invocation, command
from kernelcup.cli.output import STANDARD_OUTPUT, Output, made_folder, writing
from kernelcup.formats.catalog import task_names
from kernelcup.formats.exports import read_runs
from kernelcup.formats.flashinfer.traces import flashinfer_traces
from kernelcup.formats.kernelbench.export import kernelbench_files
from kernelcup.formats.submissions import STANDARD_INPUT
from kernelcup.model.errors import InputError
from kernelcup.model.run import Run
from kernelcup.report import text
from kernelcup.report.terminal import Terminal
from kernelcup.results import early_runs
from kernelcup.results.database import back_up
from kernelcup.results.transfer import Additions, counted_runs, export_lines, import_lines


@command
@click.argument("path", metavar="[FILE|FOLDER]", type=flags.PATH, default=STANDARD_OUTPUT)
@click.option(
    "--format",
    "kind",
    type=click.Choice(["runs", "flashinfer", "kernelbench"]),
    default="runs",
    help="By default, runs.",
)
@flags.task_filter
@flags.collections
@flags.store
def export(call: Invocation, path: Path, kind: str, task: str | None) -> None:
    """Write stored runs as JSON Lines, for `import` or for FlashInfer. Without FILE, to standard output.

    For KernelBench's analysis script, write a FOLDER. With --tasks, problems without an entry count too.
    """
    store = call.existing_store(writing=False)
    if kind == "kernelbench":
        _write_kernelbench(path, counted_runs(store, task), call.collections)
    elif kind == "flashinfer":
        traces = (trace for run in counted_runs(store, task) for trace in flashinfer_traces(run))
        _write_lines(path, traces, "trace")
    else:
        _write_lines(path, export_lines(store, task), "run")


def _write_lines(path: Path, records: Iterator[object], noun: str) -> None:
    output, count = Output(None, path), 0
    with writing(path) as stream:
        for record in records:
            stream.write(msgspec.json.encode(record) + b"\n")
            count += 1
    output.terminal.line(f"Exported {text.counted(count, noun)}.")


def _write_kernelbench(folder: Path, runs: Iterator[Run], collections: tuple[Path, ...]) -> None:
    if folder == STANDARD_OUTPUT:
        raise click.UsageError("Give a FOLDER for KernelBench's files.")
    if not (files := dict(kernelbench_files(runs, task_names(collections)))):
        raise InputError("The store has no runs of KernelBench's numbered problems.")
    for name, content in files.items():
        output = Output(folder / name)
        output.json(content)
        output.terminal.line(f"Wrote {folder / name}")


@command
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=flags.PATH)
@click.option("--runs-only", is_flag=True, help="Do not make an empty store into the export's contest.")
@flags.store
def import_command(call: Invocation, paths: tuple[Path, ...], runs_only: bool) -> None:
    """Add runs from `export` or `--json` (- for standard input): all of them or none, and none twice."""
    sources = [STANDARD_INPUT if str(path) == "-" else path for path in paths]
    lines = (line for path in sources for line in read_runs(path, early_runs.migrate_run, Additions))
    imported = import_lines(call.store(writing=True), lines, runs_only)
    terminal = Terminal()
    terminal.line(f"Imported {text.counted(imported.added, 'run')}; {imported.known:,} were there already.")
    if imported.has_adopted:
        terminal.line("The store has the export's contest and teams too, without their tokens.")
    if imported.kept_out:
        terminal.line(
            f"Withdrew {imported.kept_out:,} that did not count where they came from. `show` says why."
        )


@command
@click.argument("path", metavar="FILE", type=flags.PATH)
@flags.store
def backup(call: Invocation, path: Path) -> None:
    """Copy the whole store to a new file. This is safe while a server runs, and after one has crashed."""
    call.existing_store(writing=False)
    if path.exists():
        raise InputError(f"{path} exists already, and was left as it is.")
    back_up(call.store_path, made_folder(path.parent) / path.name)
    Terminal().line(f"Wrote {path}. To use it, give it as --store.")
