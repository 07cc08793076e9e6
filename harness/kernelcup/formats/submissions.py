"""What a caller hands to the judge, as submissions: sources, files, folders of entries and JSON Lines."""

import contextlib
import getpass
import json
import subprocess
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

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
from kernelcup.formats.flashinfer.solutions import Solution, entry_from_solution
from kernelcup.formats.json_files import convert, scan_records
from kernelcup.formats.kernelbench.names import RUN_FOLDER, in_order_of_problem, parse_sample
from kernelcup.formats.replies import code_in
from kernelcup.formats.text import INPUTS, checked_files, read_opening, valid_unicode
from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.model.submission import NESTED_LEVELS, Reference, Submission, is_too_deep

Source = str | Path | dict[str, Any] | Entry | Submission
"""A string is Python source, a path names a file or a folder, and a dict is like a line of a sweep."""

STANDARD_INPUT = Path("/dev/stdin")
LINES_SUFFIXES = (".jsonl", ".ndjson")


class SweepLine(Struct):
    """A line's code. Apart from its name, author and task, its other keys are the sender's metadata."""

    source: str | None = None
    files: dict[str, str] | None = None


def read_source(source: Source, reference: Reference | None = None) -> Submission:
    """Reads one entry, and raises `InputError` if it cannot be read. With a reference, text is a reply.

    A model may write anything, so a reply that cannot be read becomes a submission that says why.
    """
    # A chat API gives None for a reply that was cut off before its first word.
    if reference and isinstance(source, str | None):
        source = {"reply": source or ""}
    submission = (
        Submission(entry=read_entry(source)) if isinstance(source, Path) else next(read_sources(source))
    )
    submission = replace(submission, reference=reference or submission.reference)
    is_reply = submission.reference or (isinstance(source, dict) and "reply" in source)
    if submission.unreadable and not is_reply:
        raise InputError(submission.unreadable)
    return submission


def read_sources(
    sources: Source | Iterable[Source], author_from_folder: bool = False
) -> Iterator[Submission]:
    """A path may hold many entries here, and one that cannot be read becomes a submission that says why.

    With `author_from_folder`, each folder directly in a given one is named for its entries' author.
    """
    for source in [sources] if isinstance(sources, str | Path | dict | Entry | Submission) else sources:
        match source:
            case Submission():
                yield source
            case Entry():
                yield Submission(entry=source)
            case str():
                yield _attempt("submission.py", partial(entry_from_source, source))
            case Path() if _holds_records(source):
                INPUTS.add(source)
                for record, place in scan_records(source):
                    found = _read_line(record, f"{source.name}:{place}", f"{source}:{place}")
                    yield _of_run(source, found) if source.is_file() else found
            case Path() if source.is_dir() and (author_from_folder or not is_one_entry(source)):
                yield from _read_collection(source, author_from_folder)
            case Path():
                yield _of_run(source.parent, _attempt(source.name, partial(read_entry, source)))
            case _:
                yield _read_line(source, "submission.py", "The entry")


def signed(submission: Submission, author: str | None) -> Submission:
    name = valid_unicode(author or submission.entry.author or _default_author())
    return replace(submission, entry=replace(submission.entry, author=name))


@cache
def _default_author() -> str:
    with contextlib.suppress(OSError):
        result = subprocess.run(["git", "config", "user.name"], capture_output=True, check=False)
        if name := result.stdout.decode(errors="replace").strip():
            return name
    with contextlib.suppress(OSError, KeyError):
        return getpass.getuser()
    return "anonymous"


def _attempt(name: str, read: Callable[[], Entry]) -> Submission:
    try:
        return Submission(entry=read())
    except InputError as error:
        return _unreadable(name, error)


def _read_line(record: Any, name: str, origin: str) -> Submission:
    """Reads one object of JSON Lines. If its entry cannot be read, it still keeps its task and metadata."""
    if isinstance(record, InputError):
        return _unreadable(name, record)
    others = dict(record) if isinstance(record, dict) else {}
    code = {key: others.pop(key) for key in SweepLine.__struct_fields__ if key in others}
    if not code and "spec" in others and "reply" not in others:
        return _attempt(name, lambda: entry_from_solution(convert(record, Solution, origin), origin))
    reply = others.pop("reply") if isinstance(others.get("reply"), str) else None
    forms = [f"`{key}`" for key, value in (code | {"reply": reply}).items() if value is not None]
    reference = _take_reference(others, is_expected=reply is not None)
    if reference and isinstance(code.get("source"), str):
        reply = code["source"]
    name, author, task = _take(others, "name") or name, _take(others, "author"), _take(others, "task")
    if len(forms) > 1:
        reason = f"{origin}: {' and '.join(forms)} each give the code. Keep one, and rename the other."
        submission = _unreadable(name, InputError(reason))
    elif reply is None:
        submission = _attempt(name, lambda: _entry_of(convert(record, SweepLine, origin), name, origin))
    else:
        submission = _attempt(name, lambda: entry_from_source(code_in(reply), name))
    try:
        submission = replace(submission, metadata=_as_json(others, origin))
    except InputError as error:
        submission = _unreadable(name, error)
    return replace(submission, entry=replace(submission.entry, author=author), task=task, reference=reference)


def _take_reference(keys: dict[str, Any], is_expected: bool) -> Reference | None:
    """Beside a `source`, a `reference` that is no problem, such as a paper's title, stays as metadata."""
    source = keys.get("reference")
    if not isinstance(source, str) or not (is_expected or "get_inputs" in source):
        return None
    return Reference(keys.pop("reference"), _take(keys, "settings") or "")


def _take(keys: dict[str, Any], key: str) -> str | None:
    """Removes and returns a key whose value is text. A dataset's `"task": 17` stays, as metadata."""
    if not isinstance(keys.get(key), str | None):
        return None
    text = keys.pop(key, None) or ""
    return valid_unicode(text) if text.strip() else None


def _of_run(place: Path, submission: Submission) -> Submission:
    run = {RUN_FOLDER: valid_unicode(str(place.resolve()))} if parse_sample(submission.entry.name) else {}
    return replace(submission, metadata=run | submission.metadata)


def _holds_records(path: Path) -> bool:
    is_array = path.suffix.lower() == ".json" and read_opening(path).startswith("[")
    return is_array or path.suffix.lower() in LINES_SUFFIXES or path == STANDARD_INPUT


def _entry_of(line: SweepLine, name: str, origin: str) -> Entry:
    if line.files is not None:
        return entry_from_files(checked_files(list(line.files.items()), origin), name, origin)
    if line.source is not None:
        return entry_from_source(line.source, name)
    raise InputError(f"{origin}: expected `source`, `files`, `reply` or a FlashInfer solution.")


def _as_json(metadata: dict[str, Any], origin: str) -> dict[str, Any]:
    """Gives the metadata as the store will return it, with no lone surrogate and with null for NaN."""
    if is_too_deep(metadata):
        raise InputError(f"{origin}: its other keys may be nested at most {NESTED_LEVELS} levels deep.")
    try:
        text = valid_unicode(json.dumps(metadata, ensure_ascii=False, default=str))
        return dict(json.loads(text, parse_constant=lambda name: None))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{origin}: its other keys are not JSON: {error}.") from None


def _unreadable(name: str, error: InputError) -> Submission:
    return Submission(entry=Entry(name=valid_unicode(name), files={}), unreadable=valid_unicode(str(error)))


def _read_collection(folder: Path, author_from_folder: bool) -> Iterator[Submission]:
    is_problem = (folder / SOL_DEFINITION).is_file()
    for path in sorted(folder.glob("solution*")) if is_problem else in_order_of_problem(folder.iterdir()):
        if is_ignored(path.name) or (path.is_symlink() and path.is_dir()):
            continue
        if path.is_dir():
            within = valid_unicode(path.name)
            for submission in read_sources(path):
                # Every author's file may be called submission.py.
                name = within if submission.entry.name == within else f"{within}/{submission.entry.name}"
                author = within if author_from_folder else submission.entry.author
                yield replace(submission, entry=replace(submission.entry, name=name, author=author))
        elif path.suffix.lower() in (*ENTRY_SUFFIXES, *LINES_SUFFIXES) and not is_our_output(path):
            yield from read_sources(path)
