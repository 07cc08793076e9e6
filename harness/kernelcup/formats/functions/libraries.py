"""A function of a library, as an entry.

The entry holds what the function is built from, and its worker sees no more of the library than that. So
a file that is missed here fails the run, and cannot change a result unseen.
"""

import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from kernelcup.formats.imports import SUPPLIED, mentions_in
from kernelcup.formats.text import INPUTS, read_text, valid_unicode
from kernelcup.model.entry import COMPILED_SUFFIXES, HEADER_SUFFIXES, Entry, Files, stays_inside
from kernelcup.model.errors import InputError

MAX_LIBRARY_BYTES = 128 << 20
MAX_LIBRARY_FILES = 20_000
CODE_SUFFIXES = (".py", *COMPILED_SUFFIXES, *HEADER_SUFFIXES)
PROSE_SUFFIXES = (".md", ".rst")

_COMPUTES_IMPORTS = re.compile(
    r"import_module|__import__|importlib\.util|pkgutil|runpy|lazy_?(loader|import)"
)
_DOTTED_NAME = re.compile(r"(\w{1,80}(?:\.\w{1,80}){1,20})(?::[\w.]+)?")
_RELATIVE_PATH = re.compile(r"(?:\.{0,2}/)*(\w[\w.-]{0,80})(?:/.*)?")


def read_library(tree: Path, root: str, module: str, function: str, include: Sequence[str] = ()) -> Entry:
    """`root` is the folder of `tree` that holds the module's package. Nothing outside `tree` is read."""
    tree = tree.resolve()
    for name in (root, *include):
        if PurePosixPath(name).parts and not stays_inside(name):
            raise InputError(f"The path '{name}' leaves the library's folder.")
    library = _Library(tree, tree / root)
    main = library.file_of(module.split("."))
    if main is None:
        raise InputError(f"There is no module {module} in the folder '{root}'.")
    try:
        library.add_module(module.split("."))
        for name in include:
            (tree / name).stat()
            library.add(library.files_under(tree / name))
        library.follow_imports()
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return Entry(
        name=f"{module}:{function}",
        files=dict(sorted(library.files.items())),
        assets=dict(sorted(library.assets.items())),
        main=library.name_of(main),
        module=module,
        further_roots=library.further_roots,
        **calling(function),
    )


def read_from_file(path: Path, function: str) -> Entry:
    """Finds the package around the file, and the project around that."""
    path = path.resolve()
    root = next((folder for folder in path.parents if not (folder / "__init__.py").is_file()), path.parent)
    tree = project_around(root)
    module = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    return read_library(tree, str(root.relative_to(tree)), module, function)


def project_around(root: Path) -> Path:
    """The project's folder, for a package that lies in `root`, such as the project's `src`."""
    return next((folder for folder in (root, root.parent) if (folder / "pyproject.toml").is_file()), root)


def calling(function: str) -> dict[str, Any]:
    """Gives the fields of `Entry` that say which function to call, and how."""
    return {} if function == "custom_kernel" else {"function": function, "destination_passing": None}


class _Library:
    def __init__(self, tree: Path, root: Path) -> None:
        self.files: Files = {}
        self.assets: dict[str, bytes] = {}
        self._tree, self._root = tree, root
        self._roots: dict[str, Path] = {}
        """For each package that lies outside the root, the folder that holds it."""
        self._module_files: dict[object, Path | None] = {}
        self._seen: set[Path] = set()
        self._unread: list[Path] = []
        self._packages: set[Path] = set()
        self._whole_packages: set[Path] = set()
        self._room_bytes = MAX_LIBRARY_BYTES

    @property
    def further_roots(self) -> tuple[str, ...]:
        return tuple(sorted({self.name_of(root) for root in self._roots.values()}))

    def name_of(self, path: Path) -> str:
        return valid_unicode(path.relative_to(self._tree).as_posix())

    def file_of(self, parts: list[str]) -> Path | None:
        if (key := (root := self._root_of(parts), *parts)) not in self._module_files:
            *folders, last = parts
            paths = (root.joinpath(*folders, name) for name in (f"{last}/__init__.py", f"{last}.py"))
            self._module_files[key] = next((p for p in paths if p.is_file() and self._is_inside(p)), None)
        return self._module_files[key]

    def add_module(self, parts: list[str]) -> None:
        """Also adds the packages above it, and their files that are not Python, such as kernels."""
        found = [path for end in range(len(parts)) if (path := self.file_of(parts[: end + 1]))]
        self.add(found)
        if found and (package := self._root_of(parts) / parts[0]) not in self._packages and package.is_dir():
            self._packages.add(package)
            self.add(
                path for path in self.files_under(package) if path.suffix not in (".py", *PROSE_SUFFIXES)
            )

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path in self._seen:
                continue
            self._seen.add(path)
            name = self.name_of(path)
            self._room_bytes -= path.stat().st_size
            if self._room_bytes < 0 or len(self._seen) > MAX_LIBRARY_FILES:
                limits = f"{MAX_LIBRARY_FILES:,} files or {MAX_LIBRARY_BYTES >> 20} MiB"
                raise InputError(f"With {name}, the library is over the limit of {limits}.")
            if path.suffix in CODE_SUFFIXES:
                self.files[name] = read_text(path, MAX_LIBRARY_BYTES)
            else:
                INPUTS.add(path)
                self.assets[name] = path.read_bytes()
            if path.suffix == ".py":
                self._unread.append(path)

    def files_under(self, path: Path) -> Iterator[Path]:
        """Links are followed, since a package often links to the project's kernels."""
        is_loop = path.is_symlink() and any(path.exists() and path.samefile(up) for up in path.parents)
        if is_loop or not self._is_inside(path):
            return
        if path.is_file():
            yield path
        elif path.is_dir():
            for child in sorted(path.iterdir()):
                if not child.name.startswith(".") and child.name != "__pycache__":
                    yield from self.files_under(child)

    def follow_imports(self) -> None:
        while self._unread:
            path = self._unread.pop()
            source = self.files[self.name_of(path)]
            imports, strings = mentions_in(source)
            # A registry names modules in strings.
            dotted = {match[1] for match in map(_DOTTED_NAME.fullmatch, strings) if match}
            for package_name in sorted({name.partition(".")[0] for name in imports}):
                self._find_package(package_name)
            for name in sorted(imports | dotted):
                self._follow(name, path)
            if _COMPUTES_IMPORTS.search(source):
                for package in self._packages - self._whole_packages:
                    self.add(file for file in self.files_under(package) if file.suffix == ".py")
                self._whole_packages |= self._packages
            if "__file__" in source:
                self._add_named_paths(strings, path)

    def _root_of(self, parts: list[str]) -> Path:
        return self._roots.get(parts[0], self._root)

    def _find_package(self, name: str) -> None:
        """A function in `test/` may import the package in `src/`, and must get that revision of it."""
        if (
            not name.isidentifier()
            or name in SUPPLIED
            or name in sys.stdlib_module_names
            or self.file_of([name])
        ):
            return
        places = [self._tree / folder / name / "__init__.py" for folder in ("src", "")]
        # Elsewhere, a package of the same name as an installed one is more likely a copy that is not in use.
        if name not in sys.modules and not importlib.util.find_spec(name):
            places += sorted(self._tree.glob(f"*/{name}/__init__.py"))
        for place in places:
            if self._is_inside(place) and place.is_file() and not (self._root / name).is_dir():
                self._roots.setdefault(name, place.parents[1])

    def _follow(self, name: str, importer: Path) -> None:
        parts, level = name.lstrip(".").split("."), len(name) - len(name.lstrip("."))
        if level:
            holding = (root for name, root in self._roots.items() if importer.is_relative_to(root / name))
            if not importer.is_relative_to(root := next(holding, self._root)):
                return
            parts = [*importer.relative_to(root).parts[:-level], *parts]
        if (
            not all(part.isidentifier() or part == "*" for part in parts)
            or parts[0] in sys.stdlib_module_names
        ):
            return
        self.add_module(parts)
        if parts[-1] == "*" and len(parts) > 1 and self.file_of(parts[:-1]):
            # A package's `__all__` may name any of its modules.
            for child in self._root_of(parts).joinpath(*parts[:-1]).glob("*"):
                self.add_module([*parts[:-1], child.stem])

    def _add_named_paths(self, strings: frozenset[str], module: Path) -> None:
        """Adds the paths that a module names beside or above itself, such as a folder of CUDA sources."""
        names = {match[1] for match in map(_RELATIVE_PATH.fullmatch, strings) if match}
        folders = [folder for folder in module.parents if folder.is_relative_to(self._tree)]
        for path in (folder / name for folder in folders for name in sorted(names)):
            self.add(f for f in self.files_under(path) if f == path or f.suffix in CODE_SUFFIXES)

    def _is_inside(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._tree)
