"""Many entries at once: files, folders of entries, and JSON Lines of sources."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from kernelcup.formats.documents import convert
from kernelcup.formats.entries import (
    ENTRY_SUFFIXES,
    entry_from_files,
    entry_from_source,
    is_ignored,
    is_one_entry,
    is_our_output,
    read_entry,
)
from kernelcup.formats.flashinfer.definitions import SOL_DEFINITION
from kernelcup.formats.flashinfer.solutions import Solution, checked_files, entry_from_solution
from kernelcup.formats.kernelbench.names import parse_sample
from kernelcup.formats.records import Record, scan_records
from kernelcup.formats.text import read_opening, valid_unicode
from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.model.submission import Submission

STANDARD_INPUT = Path("/dev/stdin")
LINES_SUFFIXES = (".jsonl", ".ndjson")


class Line(Struct):
    """Any other key but `name`, `author` and `task` is the sender's metadata."""

    source: str | None = None
    files: dict[str, str] | None = None


def read_batch(paths: Iterable[Path], author_from_folder: bool = False) -> Iterator[Submission]:
    """With `author_from_folder`, each folder directly in a given one is named for its entries' author."""
    for path in paths:
        if path.suffix.lower() in LINES_SUFFIXES or path == STANDARD_INPUT or _is_json_array(path):
            yield from (_read_record(record, path) for record in scan_records(path))
        elif path.is_dir() and (author_from_folder or _is_collection(path)):
            yield from _read_collection(path, author_from_folder)
        else:
            yield attempt(path.name, partial(read_entry, path))


def attempt(name: str, read: Callable[[], Entry]) -> Submission:
    try:
        return Submission(entry=read())
    except InputError as error:
        return _unreadable(name, error)


def read_line(record: Any, name: str, origin: str) -> Submission:
    """One object of JSON Lines. What cannot be read still keeps its task and its metadata, if it has them."""
    others = dict(record) if isinstance(record, dict) else {}
    if "spec" in others and others.keys().isdisjoint(Line.__struct_fields__):
        return attempt(name, lambda: entry_from_solution(convert(record, Solution, origin), origin))
    for key in Line.__struct_fields__:
        others.pop(key, None)
    name, author, task = _take(others, "name") or name, _take(others, "author"), _take(others, "task")
    submission = attempt(name, lambda: _entry_of(convert(record, Line, origin), name, origin))
    try:
        submission = replace(submission, metadata=_as_json(others, origin))
    except InputError as error:
        submission = _unreadable(name, error)
    return replace(submission, entry=replace(submission.entry, author=author), task=task)


def _take(keys: dict[str, Any], key: str) -> str | None:
    """Unless it is not text: a dataset's `"task": 17` is the sender's own."""
    if not isinstance(keys.get(key), str | None):
        return None
    text = keys.pop(key, None) or ""
    return valid_unicode(text) if text.strip() else None


def _is_collection(folder: Path) -> bool:
    return (folder / SOL_DEFINITION).is_file() or not is_one_entry(folder)


def _is_json_array(path: Path) -> bool:
    return path.suffix.lower() == ".json" and read_opening(path).startswith("[")


def _read_record(record: Record, path: Path) -> Submission:
    name = f"{path.name}:{record.place}"
    if record.error:
        return _unreadable(name, record.error)
    return read_line(record.value, name, f"{path}:{record.place}")


def _entry_of(line: Line, name: str, origin: str) -> Entry:
    if line.files is not None:
        return entry_from_files(checked_files(list(line.files.items()), origin), name, origin)
    if line.source is not None:
        return entry_from_source(line.source, name)
    raise InputError(f"{origin}: expected `source`, `files` or a FlashInfer solution.")


def _as_json(metadata: dict[str, Any], origin: str) -> dict[str, Any]:
    """As it will come back from the store: with no lone surrogate, and null for NaN."""
    try:
        text = valid_unicode(json.dumps(metadata, ensure_ascii=False, default=str))
        return dict(json.loads(text, parse_constant=lambda name: None))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{origin}: its other keys are not JSON: {error}.") from None


def _unreadable(name: str, error: InputError) -> Submission:
    return Submission(entry=Entry(name=valid_unicode(name), files={}), unreadable=valid_unicode(str(error)))


def _read_collection(folder: Path, author_from_folder: bool) -> Iterator[Submission]:
    for path in _candidates(folder):
        if is_ignored(path.name) or (path.is_symlink() and path.is_dir()):
            continue
        if path.is_dir():
            for submission in read_batch([path]):
                yield replace(submission, entry=_within(path.name, submission.entry, author_from_folder))
        elif path.suffix.lower() in (*ENTRY_SUFFIXES, *LINES_SUFFIXES) and not is_our_output(path):
            yield from read_batch([path])


def _candidates(folder: Path) -> list[Path]:
    if (folder / SOL_DEFINITION).is_file():
        return sorted(folder.glob("solution*"))
    paths = sorted(folder.iterdir())
    # A KernelBench run goes in order of problem, so that each judge stays warm. Its results lie beside it.
    samples = sorted((sample, path) for path in paths if (sample := parse_sample(path.name)))
    others = (path for path in paths if not parse_sample(path.name))
    return [path for _, path in samples] + [
        p for p in others if not (samples and p.name.endswith("_results.json"))
    ]


def _within(folder_name: str, entry: Entry, is_author: bool) -> Entry:
    folder_name = valid_unicode(folder_name)
    # Every author's file may be called submission.py.
    name = entry.name if entry.name == folder_name else f"{folder_name}/{entry.name}"
    return replace(entry, name=name, author=folder_name if is_author else entry.author)
