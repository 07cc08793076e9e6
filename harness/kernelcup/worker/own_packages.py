"""Imports a library from an entry's own files, whatever else of its name is installed or on the path."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from kernelcup.model.entry import Entry, lay_out


def import_library(entry: Entry, folder: Path) -> ModuleType:
    assert entry.module
    lay_out(entry.assets, folder)
    for root in entry.further_roots:
        prefer_own_modules(folder / root)
    prefer_own_modules(folder / entry.import_root, entry.module)
    return importlib.import_module(entry.module)


def prefer_own_modules(root: Path, main: str = "") -> None:
    """From now on `main`, and all that lies in `root`, is imported from there."""
    own = {main.partition(".")[0], *(module.name for module in pkgutil.iter_modules([str(root)]))}
    for finder in sys.meta_path:
        if isinstance(finder, _OwnFinder) and finder.root == root:
            own -= finder.names
    for name in [name for name in sys.modules if name.partition(".")[0] in own]:
        del sys.modules[name]
    # For the processes that it starts, such as torch.compile's.
    sys.path.insert(0, str(root))
    # An editable install has a finder of its own, which may come before the path or fill the gaps in it.
    sys.meta_path.insert(0, _OwnFinder(root, own))


class _OwnFinder:
    def __init__(self, root: Path, names: set[str]) -> None:
        self.root, self.names = root, names

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.names:
            return None
        spec = PathFinder.find_spec(name, path or [str(self.root)])
        if spec is None:
            raise ModuleNotFoundError(f"No module named '{name}' among the entry's files", name=name)
        if spec.submodule_search_locations:
            # A namespace package would go on to search the whole path.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec
