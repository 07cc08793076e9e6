"""What a competitor is told about a task. None of the task's code runs for it."""

import ast

from msgspec import Struct

from kernelcup.formats.task_versions import parse_python
from kernelcup.model.entry import Entry, Files
from kernelcup.model.task import UTILS_SHIM, Params, RankingBy, Task

SUMMARY_CHARACTERS = 90


class TaskStatement(Struct, frozen=True, kw_only=True):
    name: str
    version: str
    summary: str
    description: str
    tolerance: str
    ranking_by: RankingBy
    tests: list[Params]
    benchmarks: list[Params]
    cpu_tests: list[Params] | None
    cpu_benchmarks: list[Params] | None
    code: Files
    """The task's Python files are no secret, since an entry can import them."""
    starter: Entry | None


def statement_of(task: Task) -> TaskStatement:
    line = task.unsupported or task.description.strip().partition("\n")[0]
    return TaskStatement(
        name=task.name,
        version=task.version,
        summary=line
        if len(line) <= SUMMARY_CHARACTERS
        else f"{line[:SUMMARY_CHARACTERS].rsplit(' ', 1)[0]}…",
        description=task.description.strip(),
        tolerance=_tolerance(task.files.get("reference.py", "")),
        ranking_by=task.ranking_by,
        tests=task.tests,
        benchmarks=task.benchmarks,
        cpu_tests=task.cpu_tests,
        cpu_benchmarks=task.cpu_benchmarks,
        code={name: text for name, text in task.files.items() if name.endswith(".py") and text != UTILS_SHIM},
        starter=task.starter or task.baseline,
    )


def _tolerance(reference: str) -> str:
    """Spells the keywords of each call that sets a tolerance, with the file's constants filled in."""
    tree = parse_python(reference) or ast.Module([], [])
    constants = {
        target.id: node.value
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
        for target in node.targets
        if isinstance(target, ast.Name)
    }

    def spelled(value: ast.expr) -> str:
        return ast.unparse(constants.get(value.id, value) if isinstance(value, ast.Name) else value)

    settings = [
        ", ".join(f"{word.arg}={spelled(word.value)}" for word in call.keywords if word.arg)
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and any(word.arg in ("rtol", "atol") for word in call.keywords)
    ]
    return "; ".join(dict.fromkeys(settings)) or "set by the task's own check_implementation"
