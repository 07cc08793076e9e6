"""One task, in the terminal."""

from collections.abc import Sequence

from kernelcup.formats.statements import TaskStatement
from kernelcup.model.task import Params
from kernelcup.report import text
from kernelcup.report.terminal import Grid, Terminal

SCORES = {
    "last": "the last benchmark's time",
    "mean": "the mean of the benchmarks' times",
    "geom": "the geometric mean of the benchmarks' times",
}


def case_grids(statement: TaskStatement, gpu_only: bool = False) -> dict[str, Grid]:
    """Gives a table for each list of cases that the task has, under its title."""
    lists = {"Tests": statement.tests, "Benchmarks": statement.benchmarks}
    if not gpu_only:
        lists["Tests without a GPU"] = statement.cpu_tests or []
        lists["Benchmarks without a GPU"] = statement.cpu_benchmarks or []
    return {title: _grid(cases) for title, cases in lists.items() if cases}


def show_statement(terminal: Terminal, statement: TaskStatement) -> None:
    terminal.line(f"{statement.name} (version {statement.version[: text.SHORT_ID]})", "bold")
    terminal.block(statement.description)
    terminal.line()
    terminal.line(f"Tolerance: {statement.tolerance}")
    terminal.line(f"Score: {SCORES[statement.ranking_by]}")
    for title, grid in case_grids(statement).items():
        terminal.line()
        terminal.line(title, "bold")
        terminal.table(grid)


def _grid(cases: Sequence[Params]) -> Grid:
    keys = list(dict.fromkeys(key for params in cases for key in params if key != "workload"))
    rows = [[str(n), *(str(params.get(key, "-")) for key in keys)] for n, params in enumerate(cases, 1)]
    return Grid([">", *(f">{key}" for key in keys)], rows)
