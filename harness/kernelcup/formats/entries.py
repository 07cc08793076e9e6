"""Entries: a file, a folder of sources, a FlashInfer solution, a library's function, or a string."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kernelcup.formats.flashinfer.definitions import SOL_DEFINITION
from kernelcup.formats.flashinfer.solutions import read_solution
from kernelcup.formats.functions.libraries import calling, read_from_file
from kernelcup.formats.kernelbench.names import task_hint_in
from kernelcup.formats.text import (
    MAX_SOURCE_FILES,
    check_size,
    clean_text,
    read_opening,
    read_own_files,
    read_text,
    valid_unicode,
)
from kernelcup.model.entry import COMPILED_SUFFIXES, HEADER_SUFFIXES, Entry, Files
from kernelcup.model.errors import InputError

ENTRY_SUFFIXES = (".py", ".json", *COMPILED_SUFFIXES)
SOURCE_SUFFIXES = (*ENTRY_SUFFIXES, *HEADER_SUFFIXES)
MAIN_FILES = ("submission.py", "main.py", "__init__.py")
EXTENSION_MARKS = ("main.cpp", "*.h", "*.cuh", "*.hpp")

_ENTRY_POINT = re.compile(
    r"^(def +(custom_kernel|run)\b|class +ModelNew\b|custom_kernel *[:=]|from +\S+ +import .*custom_kernel)",
    re.M,
)
_DIRECTIVE = re.compile(r"^[ \t]*(?:#|//)[ \t]*!POPCORN[ \t]+(\w+)[ \t]+(\S.*)", re.I | re.M)
_FUNCTION = re.compile(r"(.+\.py)::?(\w+)")
_IMPORT = re.compile(r"^[ \t]*(?:from|import) [^#\n]+", re.M)
# This is how a run, or a sweep that has none yet, begins in JSON.
_OUR_OUTPUT = re.compile(r'"format":\s*\d+,\s*"id":\s*"[0-9a-f]{16}"|\A\{"results": \[\s*\], "summary"')


def read_entry(path: Path) -> Entry:
    name = valid_unicode(Path(os.path.normpath(path.absolute())).name)
    if path.is_dir():
        return entry_from_files(read_own_files(_sources_in(path), path), name, str(path))
    if not path.exists() and (named := _FUNCTION.fullmatch(path.name)):
        return replace(_read_function(path.with_name(named[1]), named[2]), name=name)
    if path.suffix.lower() == ".json":
        return read_solution(path)
    if path.suffix in COMPILED_SUFFIXES:
        return entry_from_files({name: read_text(path)}, name, str(path))
    return entry_from_source(read_text(path), name)


def _read_function(path: Path, function: str) -> Entry:
    source = read_text(path)
    library = None if "." in path.stem else read_from_file(path, function)
    if library and len(library.files) + len(library.assets) > 1:
        return replace(library, **_hints(source))
    return replace(entry_from_source(source, valid_unicode(path.name)), **calling(function))


def entry_from_source(source: str, name: str = "submission.py") -> Entry:
    main = name if re.fullmatch(r"[^/\\\0]{1,60}\.py", name) else "submission.py"
    files = {main: clean_text(source, name)}
    check_size(files, name)
    hints: dict[str, Any] = {"task_hint": task_hint_in(name)} | _hints(files[main])
    return Entry(name=valid_unicode(name), files=files, main=main, **hints)


def entry_from_files(files: Files, name: str, origin: str) -> Entry:
    scripts = [file for file in files if file.endswith(".py") and "/" not in file]
    compiled = [file for file in files if file.endswith(COMPILED_SUFFIXES)]
    defining = [file for file in scripts if _ENTRY_POINT.search(files[file])]
    if compiled and not defining:
        hints = next(filter(None, (_hints(files[file]) for file in compiled)), {})
        return Entry(name=name, files=files, binding="torch", **hints)
    candidates = defining or scripts
    main = next((file for file in MAIN_FILES if file in candidates), None)
    if main is None and len(candidates) != 1:
        found = (
            f"It could be {' or '.join(candidates)}" if candidates else "It has no Python, C++ or CUDA file"
        )
        raise InputError(f"{origin} has no clear entry point. {found}: name the main file submission.py.")
    main = main or candidates[0]
    return Entry(name=name, files=files, main=main, **_hints(files[main]))


def is_one_entry(folder: Path) -> bool:
    """Tells one entry from a folder of entries, in which the main file leaves some entry point unused."""
    if (folder / SOL_DEFINITION).is_file():
        return False
    if any(any(folder.glob(mark)) for mark in EXTENSION_MARKS):
        return True
    main = next((folder / name for name in MAIN_FILES if (folder / name).is_file()), None)
    try:
        if main is None:
            return _has_one_entry_point(folder)
        words = set(re.findall(r"\w+", read_text(main)))
        unused = (path for path in folder.glob("*.py") if path != main and path.stem not in words)
        return not any(_ENTRY_POINT.search(read_text(path)) for path in unused if not is_ignored(path.name))
    except InputError:
        return False


def _has_one_entry_point(folder: Path) -> bool:
    """Tells whether just one of the sources has an entry point, and needs another of them to work."""
    paths = _sources_in(folder).values()
    if not 1 < len(paths) <= MAX_SOURCE_FILES:
        return False
    texts = ((path, read_text(path)) for path in paths)
    defining = (
        (path, text) for path, text in texts if _ENTRY_POINT.search(text) or "PYBIND11_MODULE" in text
    )
    match list(itertools.islice(defining, 2)):
        case [(main, text)] if main.parent == folder:
            others = [path.relative_to(folder) for path in paths if path != main]
            if main.suffix != ".py":
                return any(path.suffix in COMPILED_SUFFIXES for path in others)
            imported = set(re.findall(r"\w+", " ".join(_IMPORT.findall(text))))
            return any(
                path.parts[0].removesuffix(".py") in imported if path.suffix == ".py" else path.name in text
                for path in others
            )
    return False


def is_our_output(path: Path) -> bool:
    """Recognises results that `--json` or `export` left among the entries."""
    return path.suffix.lower() in (".json", ".jsonl") and bool(_OUR_OUTPUT.search(read_opening(path)))


def is_ignored(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "__MACOSX", "build")


def _sources_in(folder: Path) -> dict[str, Path]:
    """Gives one more than the limit, if there are so many."""
    paths = itertools.islice(_walk(folder), MAX_SOURCE_FILES + 1)
    return {valid_unicode(path.relative_to(folder).as_posix()): path for path in paths}


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_ignored(name))
        for path in (Path(parent, name) for name in sorted(names) if not is_ignored(name)):
            if path.name.endswith(SOURCE_SUFFIXES) and not is_our_output(path):
                yield path


def _hints(source: str) -> dict[str, Any]:
    """Reads the `#!POPCORN` lines. As for popcorn-cli, they may stand anywhere, and the last one counts."""
    hints: dict[str, Any] = {}
    for keyword, words in _DIRECTIVE.findall(source):
        if keyword.lower() == "leaderboard":
            hints["task_hint"] = words.split()[0]
        elif keyword.lower() in ("gpu", "gpus"):
            hints["gpu_hints"] = tuple(words.split())
    return hints
