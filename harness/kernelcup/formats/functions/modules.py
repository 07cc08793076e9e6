"""How each module that a pickled function needs reaches the judge and the worker.

An installed package goes by name, and any other module as its sources. What cannot be imported, such as a
notebook's cells or the script that is running, is left to cloudpickle, which sends functions by value.
"""

import contextlib
import dis
import importlib.machinery
import sys
import traceback
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from kernelcup.formats.functions.libraries import project_around, read_library
from kernelcup.formats.imports import find_module, holds_installed_packages, mentions_in
from kernelcup.model.entry import Entry

# The judge runs on these itself, even where they are a checkout.
ALWAYS_INSTALLED = ("kernelcup", "numpy", "torch", "triton")


class NeededModules:
    def __init__(self, registrations: contextlib.ExitStack) -> None:
        """The modules that go by value do so until `registrations` is closed."""
        self.libraries: list[Entry] = []
        self._registrations = registrations
        self._known = {"__main__"}

    def add(self, name: str | None) -> None:
        """This must come before cloudpickle meets the module."""
        if not name or name in self._known:
            return
        self._known.add(name)
        file = _file_of(name)
        if file is None or _is_installed(name, file):
            return
        parts = file.with_name(file.name.partition(".")[0]).parts[: -1 if file.stem == "__init__" else None]
        depth = name.count(".") + 1
        # Importing a module that is running would run it again, and with it this very check.
        if name in _running_modules() or ".".join(parts[-depth:]) != name:
            self._send_by_value(name)
        elif file.suffix == ".py":
            self._add_sources(name, Path(*parts[:-depth]))
        else:
            # A compiled module comes with the package that it lies in.
            self.add(name.rpartition(".")[0])

    def add_imports_of(self, code: CodeType) -> None:
        """Adds the modules that a function imports in its body, which may not have run yet."""
        package = ""
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME":
                self.add(package := step.argval)
            elif step.opname == "IMPORT_FROM" and package:
                self.add(f"{package}.{step.argval}")
            elif isinstance(step.argval, CodeType):
                self.add_imports_of(step.argval)

    def is_importable(self, name: str) -> bool:
        self.add(name)
        return name in sys.modules and name not in ("__main__", *cloudpickle.list_registry_pickle_by_value())

    def _send_by_value(self, name: str) -> None:
        if name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self._registrations.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])

    def _add_sources(self, name: str, root: Path) -> None:
        tree = project_around(root)
        self.libraries.append(library := read_library(tree, str(root.relative_to(tree)), name, "function"))
        imported = {name for text in library.files.values() for name in mentions_in(text).imports}
        # It has brought what it imports from its own folder, and may import from another of the user's.
        for other in sorted(name for name in imported if not name.startswith(".")):
            for module in (other, other.rpartition(".")[0]):
                if module and (file := _file_of(module)) and not _lies_among(file, tree, library):
                    self.add(module)


def is_loose_extension(namespace: dict[str, Any]) -> bool:
    """Whether it is a compiled module outside any package, as torch's `load_inline` builds."""
    name, file = namespace.get("__name__", ""), namespace.get("__file__") or ""
    is_compiled = file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    return is_compiled and "." not in name and not _is_installed(name, Path(file))


def _file_of(name: str) -> Path | None:
    """Finds a module's file without importing anything."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        return Path(file).absolute() if file else None
    package, *inner = name.split(".")
    spec = find_module(package)
    if spec is None or not inner:
        return Path(spec.origin) if spec and spec.has_location and spec.origin else None
    folders = [Path(folder, *inner) for folder in spec.submodule_search_locations or ()]
    files = (file for folder in folders for file in (folder / "__init__.py", folder.with_suffix(".py")))
    return next(filter(Path.is_file, files), None)


def _is_installed(name: str, file: Path) -> bool:
    if name.partition(".")[0] in (*sys.stdlib_module_names, *ALWAYS_INSTALLED):
        return True
    depth = name.count(".") + (file.stem == "__init__")
    return any(map(holds_installed_packages, file.resolve().parents[depth : depth + 1]))


def _lies_among(file: Path, tree: Path, library: Entry) -> bool:
    return file.is_relative_to(tree) and file.relative_to(tree).as_posix() in library.files


def _running_modules() -> set[object]:
    return {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
