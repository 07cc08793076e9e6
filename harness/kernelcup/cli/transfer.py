"""Moving runs between stores, and to FlashInfer and KernelBench."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from kernelcup.cli import flags
from kernelcup.cli.output import STANDARD_OUTPUT, Output, writing
from kernelcup.formats.catalog import task_names
from kernelcup.formats.exports import read_runs
from kernelcup.formats.flashinfer.traces import flashinfer_traces
from kernelcup.formats.kernelbench.export import kernelbench_files
from kernelcup.formats.submissions import STANDARD_INPUT
from kernelcup.model.errors import InputError
from kernelcup.model.run import Run
from kernelcup.report import text
from kernelcup.results import early_runs
from kernelcup.results.store import Store


@click.command()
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
def export(path: Path, kind: str, task: str | None, collections: tuple[Path, ...], store_path: Path) -> None:
    """Write stored runs as JSON Lines, for `import` or for FlashInfer. Without FILE, to standard output.

    For KernelBench's analysis script, write a FOLDER. With --tasks, problems without an entry count too.
    """
    if not store_path.exists():
        raise InputError(f"There is no store {store_path}.")
    with Store(store_path) as store:
        runs = (store.load(summary.id) for summary in reversed(store.history(task)))
        standing = (run for run in runs if not store.withdrawal(run.id))
        if kind == "kernelbench":
            _write_kernelbench(path, standing, collections)
        elif kind == "flashinfer":
            _write_lines(path, (trace for run in standing for trace in flashinfer_traces(run)), "trace")
        else:
            _write_lines(path, _run_records(store, runs), "run")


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


def _run_records(store: Store, runs: Iterator[Run]) -> Iterator[object]:
    return (msgspec.to_builtins(run) | {"withdrawn": store.withdrawal(run.id)} for run in runs)


@click.command("import")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=flags.PATH)
@flags.store
def import_runs(paths: tuple[Path, ...], store_path: Path) -> None:
    """Add runs from `export` or `--json` (- for standard input): all of them or none, and none twice."""
    seen = itertools.count()
    sources = [STANDARD_INPUT if str(path) == "-" else path for path in paths]
    records = (record for path in sources for record in read_runs(path, early_runs.migrate_run))
    with Store(store_path, writing=True) as store, store.database.transaction():
        added = store.add(record for record, _ in zip(records, seen, strict=False))
        for statement in early_runs.MARK_SUBMISSIONS:
            store.database.query(statement)
    Output(None).terminal.line(
        f"Imported {text.counted(added, 'run')}; {next(seen) - added:,} were there already."
    )
