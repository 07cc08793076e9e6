"""The functions that a library declares in its pyproject.toml, and which of them a change touched."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from kernelcup.formats.functions.cases import Operator
from kernelcup.formats.functions.libraries import read_library
from kernelcup.formats.functions.tasks import read_function_task
from kernelcup.formats.text import PLAIN_SPACES, read_text
from kernelcup.gate.changes import Change, IsTouched
from kernelcup.gate.snapshots import Snapshots, read_or_explain
from kernelcup.model.entry import Entry, digest_of
from kernelcup.model.errors import InputError
from kernelcup.model.python import tomllib
from kernelcup.model.task import Task

PROJECT_FILE = "pyproject.toml"

_FUNCTION_NAME = re.compile(r"\w{1,100}(\.\w{1,100})*:\w+")
_TASK_NAME = re.compile(r"[^/\0]{1,100}")


class Declaration(Operator, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A row names a task, or it makes its own from a reference, inputs and the keys of `Operator`."""

    function: str
    task: str = ""
    reference: str = ""
    inputs: str = ""
    root: str = ""
    include: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.task and (self.reference or self.inputs or self.operator != Operator()):
            raise ValueError("a row with `task` takes no `reference`, `inputs`, `cases` or the like")
        if not self.task and not (self.reference and self.inputs):
            raise ValueError("a row needs `task`, or both `reference` and `inputs`")
        if self.task and not _TASK_NAME.fullmatch(self.task):
            raise ValueError("`task` takes a task's name, with no slash and at most 100 characters")
        for key in ("function",) if self.task else ("function", "reference", "inputs"):
            if not _FUNCTION_NAME.fullmatch(getattr(self, key)):
                raise ValueError(f"`{key}` must have the form MODULE:FUNCTION, such as mylib.ops:swiglu")

    def __str__(self) -> str:
        return f"{self.function} on {self.task}" if self.task else f"{self.function} against {self.reference}"

    @property
    def operator(self) -> Operator:
        return Operator(**{key: getattr(self, key) for key in Operator.__struct_fields__})

    @property
    def task_key(self) -> str:
        """Rows that make the same demands have the same key. A slash keeps it apart from a task's name."""
        demands = msgspec.to_builtins([self.inputs, self.operator])
        return self.task or f"{self.reference}/{digest_of(demands)}"

    def read_task(self, tree: Path) -> Task | str:
        sources = self.reference, self.inputs, self.operator, self.root_in(tree), self.include
        return read_or_explain(tree, lambda: read_function_task(tree, *sources))

    def read(self, tree: Path) -> Entry | str:
        module, _, function = self.function.partition(":")
        sources = self.root_in(tree), module, function, self.include
        return read_or_explain(tree, lambda: read_library(tree, *sources))

    def root_in(self, tree: Path) -> str:
        package = re.split("[.:]", self.function)[0]
        is_in_src = (tree / "src" / package).is_dir() or (tree / "src" / f"{package}.py").is_file()
        return self.root or ("src" if is_in_src else ".")


class _Table(Struct, forbid_unknown_fields=True):
    entries: list[Declaration] = []


def declared_in(tree: Path) -> list[Declaration] | str:
    """Gives the rows of the table, or why they cannot be read."""
    file = tree / PROJECT_FILE
    if file.is_symlink() and not (file.is_file() and file.resolve().is_relative_to(tree)):
        return "It is a link, and leads to no file of the repository."
    if not file.is_file():
        return []
    try:
        tools = tomllib.loads(read_text(file).translate(PLAIN_SPACES)).get("tool")
        table = msgspec.convert(tools.get("kernelcup", {}) if isinstance(tools, dict) else {}, _Table)
    except (InputError, tomllib.TOMLDecodeError, msgspec.ValidationError, RecursionError) as error:
        return str(error).replace(f"{tree}/", "")
    return table.entries


class Library:
    """The base's table decides what is checked, and the change's table can only add to it."""

    def __init__(self, trees: Snapshots) -> None:
        self.trees = trees
        base, fork, proposed = map(declared_in, trees)
        self.fault = proposed if isinstance(proposed, str) else None
        """Why the change's table cannot be read."""
        # If the base's table broke after the fork, the fork's decides, or its rows would go unjudged.
        tables = fork if isinstance(base, str) else base, fork, proposed
        self._tables = [[] if isinstance(table, str) else table for table in tables]
        rows = self._tables[0] + self._tables[-1]
        self.tasks = {row.task for row in rows if row.task}
        self.own_tasks = list(dict.fromkeys(row.task_key for row in rows if not row.task))
        """The keys of the tasks that rows make from a reference."""

    def revisions_of_task(self, key: str) -> Iterator[Task | str | None]:
        """Reads a row's own task at the base, at the fork and in the change, wherever it is declared."""
        for table, tree in zip(self._tables, self.trees, strict=True):
            yield next((row.read_task(tree) for row in table if row.task_key == key), None)

    def changes(self, task: str, is_touched: IsTouched) -> Iterator[Change]:
        base, fork, proposed = (
            {(row.function, row.root_in(tree)): row for row in table if row.task_key == task}
            for table, tree in zip(self._tables, self.trees, strict=True)
        )
        dropped = [fork[key] for key in base if key in fork and key not in proposed and not self.fault]
        for key, row in base.items():
            # Each revision knows best which further files it needs.
            old = fork.get(key, row).read(self.trees.fork)
            new = proposed.get(key, row).read(self.trees.change)
            if is_dropped := fork.get(key) in dropped:
                yield Change(str(row), None)
            if isinstance(new, str):
                # A row that the base has gained since may name code that is not here yet.
                if key in proposed or (not is_dropped and new != old):
                    yield Change(str(row), new)
            elif new != old or is_touched(new):
                yield Change(str(row), new, old, is_dropped=is_dropped)
        for row in (row for key, row in proposed.items() if key not in base and key not in fork):
            earlier = _forerunner(row, dropped)
            was = earlier.read(self.trees.fork) if earlier else None
            yield Change(str(row), row.read(self.trees.change), was, str(earlier or row))


def _forerunner(row: Declaration, dropped: list[Declaration]) -> Declaration | None:
    """A function that was renamed or moved is still compared with what it was."""
    name = row.function.partition(":")[2]
    return max(
        dropped,
        key=lambda old: (old.function == row.function, old.function.endswith(f":{name}")),
        default=None,
    )
