"""What Python sources import and define, as far as reading them tells. Nothing here runs them."""

import ast
import functools
import importlib.util
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from kernelcup.formats.task_versions import parse_python
from kernelcup.model.entry import Entry

# The task and the judge supply these modules to every entry.
SUPPLIED = frozenset({"task", "utils", "reference", "submission", "kernelcup"})

OutsideImports = dict[str, Path | None]
"""Maps a top-level module to where it lies, or to None where only running the entry would tell."""


class Mentions(NamedTuple):
    imports: frozenset[str]
    """Dotted names, with leading dots if relative. The last part may be an attribute, or `*`."""
    strings: frozenset[str]


# The gate reads a library for each of its functions in each revision, and nearly every file is the same.
@functools.lru_cache(maxsize=4096)
def mentions_in(source: str) -> Mentions:
    nodes = syntax_nodes(source)
    strings = (n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
    return Mentions(frozenset(_imported_names(nodes)), frozenset(strings))


def syntax_nodes(source: str) -> list[ast.AST]:
    return list(ast.walk(tree)) if (tree := parse_python(source)) else []


def names_bound_by(nodes: Iterable[ast.AST]) -> set[str]:
    """What these nodes define, assign or import. `import *` gives the name `*`."""
    names = set()
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                names.add(name)
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)) | ast.MatchStar(str(name)):
                names.add(name)
            case ast.alias(imported, alias):
                names.add(alias or imported.partition(".")[0])
    return names


def _imported_names(nodes: Sequence[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                yield from ("." * level + ".".join(filter(None, [module, alias.name])) for alias in names)
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(name)), *_],
            ):
                yield name


def outside_imports(
    entry: Entry, checkouts: Sequence[Path] = (), loaded: Sequence[str] = ()
) -> OutsideImports:
    """Finds code that is neither the entry's nor installed, and so can change while the entry does not.

    What lies in one of the folders `checkouts` counts even if a copy of it is installed. `loaded` has the
    paths that a run of the entry was seen to import, which shows the names that it computes too.
    """
    scripts = {PurePosixPath(name): text for name, text in entry.files.items() if name.endswith(".py")}
    names = {name.partition(".")[0] for text in scripts.values() for name in mentions_in(text).imports}
    # A lone file is not on the path, so its own name means some other module.
    roots = (
        [entry.import_root, *map(PurePosixPath, [*entry.further_roots, ""])]
        if entry.module or len(entry.files) > 1
        else []
    )
    inner = (path.relative_to(root) for path in scripts for root in roots if root in path.parents)
    own = {path.parts[0].removesuffix(".py") for path in inner}
    moves_the_path = any("sys.path" in text for text in scripts.values())
    outside: OutsideImports = {
        path.name.partition(".")[0]: path
        for path in map(Path, loaded)
        if not holds_installed_packages(path.parent)
    }
    for name in sorted(filter(None, names - own - SUPPLIED - sys.stdlib_module_names - {"__main__"})):
        checked_out = PathFinder.find_spec(name, [str(folder) for folder in checkouts])
        places = _places(checked_out if checked_out and checked_out.origin else find_module(name))
        if place := next((place for place in places if not holds_installed_packages(place.parent)), None):
            outside[name] = place
        elif not places and moves_the_path:
            outside[name] = None
    return outside


def describe_outside(outside: OutsideImports) -> str:
    listed = ", ".join(f"{name} ({place})" if place else name for name, place in outside.items())
    return f"imports code that is neither its own nor installed: {listed}"


def find_module(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None


def _places(spec: ModuleSpec | None) -> list[Path]:
    """Gives a package's folders, or a module's file."""
    if spec is None:
        return []
    names = spec.submodule_search_locations or [spec.origin or ""]
    return [Path(name).resolve() for name in names if name and Path(name).exists()]


def holds_installed_packages(folder: Path) -> bool:
    sites = [Path(name).resolve() for name in (*site.getsitepackages(), site.getusersitepackages())]
    # `pip install --target` fills any folder.
    return any(map(folder.is_relative_to, sites)) or any(folder.glob("*.dist-info"))
