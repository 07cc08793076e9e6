"""Which of a library's kernels a change edited, and no run launched."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kernelcup.formats.functions.libraries import CODE_SUFFIXES
from kernelcup.formats.imports import syntax_nodes
from kernelcup.formats.text import read_text
from kernelcup.gate.checks import Check
from kernelcup.gate.snapshots import Snapshots, read_or_explain
from kernelcup.model.run import Run

# These are the decorators of Triton, Gluon, CuTe DSL, cuTile, Helion and TileLang.
_DECORATOR = re.compile(r"(?!torch\.|jax\.)(\w+\.)*(jit|kernel|prim_func)\b(?!\.)")
_CUDA_KERNEL = re.compile(r"__global__[^;{}]{0,300}?\b(?!__)(\w+)\s*\(")


def uncovered_kernels(trees: Snapshots, edited: Iterable[Path], runs: Sequence[Run]) -> Iterator[Check]:
    """`edited` has paths within the trees."""
    changed = {path: names for path in edited if (names := _changed_kernels(trees, path))}
    covered = {(path, name) for run in runs if changed for path, name in _covered_by(run)}
    for path, names in changed.items():
        if missed := [name for name in names if (path.as_posix(), name) not in covered]:
            details = "Declare a function and cases that launch them, under [[tool.kernelcup.entries]]."
            yield Check(path.as_posix(), "uncovered", f"changed, and never ran: {', '.join(missed)}", details)


def _changed_kernels(trees: Snapshots, path: Path) -> list[str]:
    def kernels(tree: Path) -> dict[str, str]:
        file = tree / path
        if path.suffix not in CODE_SUFFIXES or not file.is_file() or file.resolve() != file:
            return {}
        found = read_or_explain(tree, lambda: _kernels_in(path.name, read_text(file)))
        return {} if isinstance(found, str) else found

    before = kernels(trees.fork)
    return [name for name, code in kernels(trees.change).items() if before.get(name) != code]


def _kernels_in(file: str, source: str) -> dict[str, str]:
    """Maps each kernel's name to its code. A kernel in CUDA is taken to reach as far as the next one."""
    kernels, cuda_sources = {}, [] if file.endswith(".py") else [source]
    for node in syntax_nodes(source) if file.endswith(".py") else []:
        if isinstance(node, ast.FunctionDef):
            if any(_DECORATOR.match(ast.unparse(decorator)) for decorator in node.decorator_list):
                kernels[node.name] = ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            cuda_sources.append(node.value)
    for _, *parts in map(_CUDA_KERNEL.split, cuda_sources):
        for name, code in zip(parts[::2], parts[1::2], strict=True):
            kernels[name] = kernels.get(name, "") + code
    return kernels


def _covered_by(run: Run) -> set[tuple[str, str]]:
    """Gives the file and name of each kernel that was launched, and of those that these call in turn."""
    kernels = {
        (file, n): code
        for file, text in run.entry.files.items()
        for n, code in _kernels_in(file, text).items()
    }
    covered = {key for key in kernels if any(_is_launch_of(key[1], launched) for launched in run.launched)}
    callers = list(covered)
    while callers:
        file, _ = caller = callers.pop()
        words = set(re.findall(r"\w+", kernels[caller])) if file.endswith(".py") else set()
        callers += (called := {key for key in kernels.keys() - covered if key[1] in words})
        covered |= called
    return covered


def _is_launch_of(name: str, launched: str) -> bool:
    """C++ puts a name's length before it, and the languages other than Triton add words around it."""
    if launched.startswith("_Z"):
        return f"{len(name)}{name}" in launched
    return launched in (name, f"{name}_kernel", f"_helion_{name}") or launched.startswith(
        f"kernel_cutlass_{name}_"
    )
