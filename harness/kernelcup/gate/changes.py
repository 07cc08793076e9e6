"""Which entries differ between two snapshots, and what each was before."""

import difflib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kernelcup.formats.entries import ENTRY_SUFFIXES, is_ignored, read_entry
from kernelcup.gate.snapshots import ENTRY_ROOTS, read_or_explain
from kernelcup.model.entry import Entry

# As in git, an entry counts as renamed if it keeps this share of its lines.
RENAME_SIMILARITY = 0.5

Entries = dict[str, Entry | str]
"""Maps a path to its entry, or to the reason why that cannot be read."""
IsTouched = Callable[[Entry | str], bool]
"""Tells whether an entry must be checked although its own files are as they were."""


class Change(NamedTuple):
    path: str
    new: Entry | str | None
    """The entry, or why it cannot be read, or None if it was deleted."""
    old: Entry | str | None = None
    old_path: str | None = None
    is_dropped: bool = False
    """The change no longer declares it, so its function may be gone."""


def task_folders(snapshot: Path, *roots: str) -> set[str]:
    return {folder.name for root in roots for folder in _children(snapshot / root) if folder.is_dir()}


def strays(snapshot: Path) -> set[str]:
    """Finds scripts that lie beside the tasks' folders, where no task would judge them."""
    paths = (path for root in ENTRY_ROOTS for path in _children(snapshot / root))
    return {
        f"{path.parent.name}/{path.name}" for path in paths if path.suffix == ".py" and path.stem[0] != "_"
    }


def entries_of(snapshot: Path, task: str) -> Entries:
    entries: Entries = {}
    for path in (path for root in ENTRY_ROOTS for path in _children(snapshot / root / task)):
        if any(file.suffix.lower() in ENTRY_SUFFIXES for file in [path, *path.rglob("*")]):
            entries[path.relative_to(snapshot).as_posix()] = read_or_explain(
                snapshot, partial(read_entry, path)
            )
    return entries


def changes_between(before: Entries, after: Entries, is_touched: IsTouched) -> list[Change]:
    gone = {path: old for path, old in before.items() if path not in after and isinstance(old, Entry)}
    changes = []
    for path, new in after.items():
        old_path = path if path in before else _renamed_from(new, gone)
        old = before.get(old_path or "")
        gone.pop(old_path or "", None)
        if new != old or is_touched(new):
            changes.append(Change(path, new, old, old_path))
    return changes + [Change(path, None) for path in gone]


def _renamed_from(new: Entry | str, gone: dict[str, Entry]) -> str | None:
    if not gone or isinstance(new, str):
        return None
    similarity, path = max((_similarity(old, new), path) for path, old in gone.items())
    return path if similarity >= RENAME_SIMILARITY else None


def _similarity(*entries: Entry) -> float:
    old, new = ("\n".join(entry.files.values()).splitlines() for entry in entries)
    return difflib.SequenceMatcher(None, old, new).quick_ratio()


def _children(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if not is_ignored(path.name)] if folder.is_dir() else []
