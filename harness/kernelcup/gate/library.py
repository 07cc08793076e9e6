"""The functions that a library declares in its pyproject.toml, and which of them a change touched."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kernelcup.formats.functions.libraries import read_library
from kernelcup.formats.text import PLAIN_SPACES, read_text
from kernelcup.gate.changes import Change, IsTouched
from kernelcup.gate.snapshots import Snapshots, read_or_explain
from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError

PROJECT_FILE = "pyproject.toml"


class Declaration(Struct, frozen=True, forbid_unknown_fields=True):
    task: Annotated[str, Meta(pattern=r"^[^/\0]{1,100}\Z")]
    function: Annotated[str, Meta(pattern=r"^\w{1,100}(\.\w{1,100})*:\w+\Z")]
    root: str = "."
    include: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.function} on {self.task}"

    def read(self, tree: Path) -> Entry | str:
        module, _, function = self.function.partition(":")
        return read_or_explain(tree, lambda: read_library(tree, self.root, module, function, self.include))


class _Table(Struct, forbid_unknown_fields=True):
    entries: list[Declaration] = []


def declared_in(snapshot: Path) -> list[Declaration] | str:
    """Gives the rows of the table, or why they cannot be read."""
    if not (snapshot / PROJECT_FILE).is_file():
        return []
    try:
        tools = tomllib.loads(read_text(snapshot / PROJECT_FILE).translate(PLAIN_SPACES)).get("tool")
        table = msgspec.convert(tools.get("kernelcup", {}) if isinstance(tools, dict) else {}, _Table)
    except (InputError, tomllib.TOMLDecodeError, msgspec.ValidationError, RecursionError) as error:
        return str(error).replace(f"{snapshot}/", "")
    return list(dict.fromkeys(table.entries))


class Library:
    """The base's table decides what is checked, and the change's table can only add to it."""

    def __init__(self, snapshots: Snapshots, trees: Snapshots) -> None:
        """The tables come from `snapshots`, and the code from `trees`."""
        self._trees = trees
        tables = [declared_in(snapshot) for snapshot in snapshots]
        self.fault = tables[-1] if isinstance(tables[-1], str) else None
        """Why the change's table cannot be read."""
        self._base, self._fork, self._proposed = ([] if isinstance(t, str) else t for t in tables)

    @property
    def tasks(self) -> set[str]:
        return {row.task for row in self._base + self._proposed}

    def changes(self, task: str, is_touched: IsTouched) -> Iterator[Change]:
        base, fork, proposed = (
            {(row.function, row.root): row for row in table if row.task == task}
            for table in (self._base, self._fork, self._proposed)
        )
        dropped = [fork[key] for key in base if key in fork and key not in proposed and not self.fault]
        for key, row in base.items():
            # Each revision knows best which further files it needs.
            old = fork.get(key, row).read(self._trees.fork)
            new = proposed.get(key, row).read(self._trees.change)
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
            was = earlier.read(self._trees.fork) if earlier else None
            yield Change(str(row), row.read(self._trees.change), was, str(earlier or row))


def _forerunner(row: Declaration, dropped: list[Declaration]) -> Declaration | None:
    """A function that was renamed or moved is still compared with what it was."""
    name = row.function.partition(":")[2]
    return max(
        dropped,
        key=lambda old: (old.function == row.function, old.function.endswith(f":{name}")),
        default=None,
    )
