"""Checking a function against its reference."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kernelcup.cli import flags
from kernelcup.cli.invocation import Invocation, command, typed_command
from kernelcup.cli.output import write
from kernelcup.formats.functions.cases import INPUTS_MODULE, REFERENCE_MODULE, Operator
from kernelcup.formats.functions.libraries import read_from_file
from kernelcup.formats.functions.tasks import function_task, loaded_by_name
from kernelcup.formats.text import valid_unicode
from kernelcup.formats.yaml_files import parse_value
from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.report.checks import show_check
from kernelcup.report.scaling import plot

FUNCTION = "FILE.py:FUNCTION"


@command
@click.argument("function", metavar=FUNCTION)
@click.option("--reference", required=True, metavar=FUNCTION, help="What it must agree with.")
@click.option("--inputs", required=True, metavar=FUNCTION, help="Draws the arguments of a case.")
@click.option("--set", "keys", multiple=True, metavar="KEY=A,B", help="Every combination is a case.")
@click.option("--backward", is_flag=True, help="Check and time the gradients too.")
@click.option("--gradient", "gradients", multiple=True, metavar="INPUT", help="Only these inputs' gradients.")
@click.option("--in-place", multiple=True, metavar="INPUT", help="It may overwrite this input.")
@click.option("--contiguous-only", is_flag=True, help="It takes no strided inputs.")
@click.option(
    "--skip", type=click.Choice(["ragged", "huge", "probes"]), multiple=True, help="Leave this out."
)
@click.option(
    "--mode", type=click.Choice(["test", "benchmark"]), default="benchmark", help="test times nothing."
)
@click.option("--seed", type=click.IntRange(0, flags.MAX_SEED), metavar="N", help="Repeat a run.")
@click.option("--plot", "plot_path", type=flags.PATH, metavar="FILE.svg", help="Plot time against size.")
@flags.judging
@flags.json
def check(
    call: Invocation,
    function: str,
    reference: str,
    inputs: str,
    keys: Sequence[str],
    backward: bool,
    gradients: Sequence[str],
    in_place: Sequence[str],
    contiguous_only: bool,
    skip: Sequence[Any],
    plot_path: Path | None,
) -> None:
    """Check a function against its reference on every case, and time both."""
    files = [Path(name.rpartition(":")[0]) for name in (function, reference, inputs)]
    output = call.output(plot_path, inputs=files)
    options = call.options(typed_command())
    operator = Operator(
        cases=_cases(keys),
        backward=list(gradients) or backward,
        in_place=list(in_place),
        contiguous_only=contiguous_only,
        skip=list(skip),
    )
    entry, baseline = _read(function), loaded_by_name(_read(reference), REFERENCE_MODULE)
    task = function_task(baseline, loaded_by_name(_read(inputs), INPUTS_MODULE), operator)
    with call.judge(task) as judge:
        run = judge.run(entry, options)
    show_check(output.terminal, run)
    output.json(run)
    if plot_path:
        try:
            drawn = plot(run, None)
        except InputError as error:
            # The verdict stands, and so decides the exit code.
            output.terminal.line(f"{plot_path} was not written. {error}", "yellow")
        else:
            write(plot_path, drawn.svg)
    sys.exit(run.verdict.exit_code)


def _read(name: str) -> Entry:
    file, _, function = name.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise InputError(f"'{name}' does not have the form {FUNCTION}.")
    if not Path(file).is_file():
        raise InputError(f"There is no file {file}.")
    return read_from_file(Path(file), function)


def _cases(words: Sequence[str]) -> dict[str, Any]:
    """A key's values are the items of a YAML list, so a shape is written in brackets."""
    cases: dict[str, Any] = {}
    for word in map(valid_unicode, words):
        key, _, text = (part.strip() for part in word.partition("="))
        if not key or not text or not isinstance(values := parse_value(f"[{text}]"), list):
            raise InputError(f"--set takes KEY=A,B, not '{word}'.")
        cases.setdefault(key, []).extend(values)
    return cases
