"""The entries that a library declares in its pyproject.toml."""

import tomllib
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kernelcup.formats.functions.libraries import read_library
from kernelcup.formats.text import read_text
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
        """The entry as that tree has it, or why it cannot be read."""
        module, _, function = self.function.partition(":")
        try:
            return read_library(tree, self.root, module, function, self.include)
        except InputError as error:
            return str(error).replace(f"{tree}/", "")


class _Table(Struct, forbid_unknown_fields=True):
    entries: list[Declaration] = []


class _Tools(Struct):
    kernelcup: _Table | None = None


class _Project(Struct):
    tool: _Tools | None = None


def declared_in(snapshot: Path) -> list[Declaration] | str:
    """Its rows, or why they cannot be read."""
    if not (snapshot / PROJECT_FILE).is_file():
        return []
    try:
        tool = msgspec.convert(tomllib.loads(read_text(snapshot / PROJECT_FILE)), _Project).tool
    except (InputError, tomllib.TOMLDecodeError, msgspec.ValidationError, RecursionError) as error:
        return str(error).replace(f"{snapshot}/", "")
    return list(dict.fromkeys(tool.kernelcup.entries)) if tool and tool.kernelcup else []
