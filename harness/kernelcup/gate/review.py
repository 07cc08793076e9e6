"""Takes a change through the gate, task by task."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from kernelcup.formats.catalog import bundled_tasks, find_named
from kernelcup.formats.functions.libraries import PROSE_SUFFIXES
from kernelcup.formats.gpumode.folders import TASK_FILE, read_task_folder
from kernelcup.formats.imports import OutsideImports, describe_outside, outside_imports
from kernelcup.formats.text import INPUTS, valid_unicode
from kernelcup.gate.changes import Change, changes_between, entries_of, strays, task_folders
from kernelcup.gate.checks import Check, Gatekeeper
from kernelcup.gate.coverage import uncovered_kernels
from kernelcup.gate.library import PROJECT_FILE, Library, declared_in
from kernelcup.gate.snapshots import (
    ROOTS,
    TASKS,
    Commit,
    Repository,
    Snapshots,
    escaping_links,
    read_or_explain,
)
from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.model.run import Mode, Run
from kernelcup.model.task import Task


def review(
    repository: Repository,
    base: str,
    gatekeeper: Gatekeeper,
    collections: Sequence[Path],
    every_entry: bool = False,
) -> Iterator[Check]:
    """With `every_entry`, those that did not change are judged too."""
    tip, fork = repository.base_and_fork(base)
    with tempfile.TemporaryDirectory(prefix="kernelcup-") as name:
        folder = Path(name).resolve()
        inner = {path: _within(path, repository) for path in [*collections, bundled_tasks()]}
        paths = [*ROOTS, PROJECT_FILE]
        snapshots = trees = Snapshots(
            repository.copy_commit(tip, folder / "base", [*paths, *map(str, filter(None, inner.values()))]),
            repository.copy_commit(fork, folder / "fork", paths),
            repository.copy_working_tree(folder / "change", paths),
        )
        # Only a library needs all of its files. So does a linked table, whose target may lie anywhere.
        if any(map(declared_in, snapshots)):
            whole_fork = repository.copy_commit(fork, folder / "whole-fork")
            trees = Snapshots(
                whole_fork if tip == fork else repository.copy_commit(tip, folder / "whole-base"),
                whole_fork,
                repository.copy_working_tree(folder / "whole-change"),
            )
        searched = _in_order_of_trust(inner, snapshots.base)
        edited = [path for path in repository.changed_since(fork) if path.suffix not in PROSE_SUFFIXES]
        library = Library(trees)
        under_way = _Review(repository.root, edited, snapshots, library, gatekeeper, searched, every_entry)
        yield from (_presentable(check, snapshots) for check in under_way.checks())
        # What was read in a copy is an input of the gate where it lies in the repository.
        for path in [path.relative_to(folder) for path in INPUTS.paths if path.is_relative_to(folder)]:
            INPUTS.add(repository.root.joinpath(*path.parts[1:]))


def exit_code(checks: Sequence[Check], allow_unverified: bool) -> int:
    if any(check.status == "failed" for check in checks):
        return 1
    return 3 if any(check.is_in_the_way(allow_unverified) for check in checks) else 0


def record_of(check: Check, commit: Commit, earlier: Sequence[Check]) -> Run | None:
    """Gives the check's run as `gate --all` saves it, under a name that follows it from commit to commit."""
    if check.run is None:
        return None
    # One function may be declared against one reference several times, with other cases.
    namesakes = sum(other.path == check.path and other.run is not None for other in earlier)
    name = check.run.name if check.run.entry.module else check.path
    return replace(
        check.run,
        name=f"{name} ({namesakes + 1})" if namesakes else name,
        # A function that failed its tests was never timed, and belongs in the history all the same.
        mode=Mode.BENCHMARK,
        commit=commit.name,
        metadata={"committed": commit.date, "subject": commit.subject},
    )


def _within(place: Path, repository: Repository) -> Path | None:
    path = place.resolve()
    return path.relative_to(repository.root) if path.is_relative_to(repository.root) else None


def _in_order_of_trust(collections: dict[Path, Path | None], base: Path) -> list[Path]:
    """The change can edit a collection in the repository, so its copy only supplies new names."""
    trusted = [base / inner if inner else path for path, inner in collections.items()]
    edited = [
        path for path, inner in collections.items() if inner and not any(map(inner.is_relative_to, ROOTS))
    ]
    return [base / TASKS, *trusted, *edited]


def _presentable(check: Check, snapshots: Snapshots) -> Check:
    details = valid_unicode(check.details.replace(f"{snapshots.change}/", ""))
    return replace(
        check, path=valid_unicode(check.path), summary=valid_unicode(check.summary), details=details
    )


def _remove_escaping_links(snapshots: Snapshots) -> Iterator[Check]:
    for link in escaping_links(snapshots.change):
        path = link.relative_to(snapshots.change)
        if not (snapshots.fork / path).is_symlink() or (snapshots.fork / path).readlink() != link.readlink():
            yield Check(str(path), "failed", "a link that leaves the tasks and entries")
        link.unlink()
    for link in escaping_links(snapshots.fork):
        link.unlink()


@dataclass
class _Review:
    root: Path
    edited: list[Path]
    """The files of the working tree that the change touched, from its root, other than prose."""
    snapshots: Snapshots
    library: Library
    gatekeeper: Gatekeeper
    collections: list[Path]
    every_entry: bool

    def checks(self) -> Iterator[Check]:
        yield from _remove_escaping_links(self.snapshots)
        _, fork, change = self.snapshots
        for stray in sorted(strays(change) - strays(fork)):
            yield Check(stray, "failed", "an entry must lie in the folder of its task")
        if fault := self.library.fault:
            yield Check(PROJECT_FILE, "failed", "unreadable", fault)
        names = sorted(task_folders(change, *ROOTS) | task_folders(fork, *ROOTS) | self.library.tasks)
        runs = []
        previous = None
        for check in chain(*map(self._task, names), *map(self._own_task, self.library.own_tasks)):
            runs += [check.run] if check.run else []
            # A row and its function that are removed together are one removal.
            if check.status != "deleted" or check != previous:
                yield check
            previous = check
        if self.library.tasks or self.library.own_tasks:
            code = [path for path in self.edited if path.parts[0] not in ROOTS]
            yield from uncovered_kernels(self.library.trees, code, runs)

    def _task(self, name: str) -> Iterator[Check]:
        path = f"{TASKS}/{name}"
        base, fork, proposed = (_task_in(snapshot, name) for snapshot in self.snapshots)
        judging = base if isinstance(base, Task) else _task_named(name, self.collections)
        if changed := _if_changed(proposed, fork):
            yield self.gatekeeper.task(path, changed, "a changed task" if judging else "a new task")
        elif isinstance(proposed, str) and proposed != fork:
            yield Check(path, "failed", "unreadable", proposed)
        elif proposed is None and fork is not None:
            yield Check.of_removal(path)

        is_touched = partial(self._is_touched, changed is not None)
        before, after = entries_of(self.snapshots.fork, name), entries_of(self.snapshots.change, name)
        for change in [*changes_between(before, after, is_touched), *self.library.changes(name, is_touched)]:
            check = self._entry(change, judging, changed)
            yield check or Check(change.path, "failed", f"there is no task '{name}' to judge it")

    def _own_task(self, key: str) -> Iterator[Check]:
        base, fork, proposed = self.library.revisions_of_task(key)
        changed, is_broken = _if_changed(proposed, fork), isinstance(proposed, str) and proposed != fork
        judging = base if isinstance(base, Task) and not is_broken else None
        fault = proposed if isinstance(proposed, str) else str(base)
        for change in self.library.changes(key, partial(self._is_touched, is_broken or changed is not None)):
            check = self._entry(change, judging, changed)
            yield check or Check(change.path, "failed", "its reference or inputs cannot be read", fault)

    def _is_touched(self, has_task_changed: bool, entry: Entry | str) -> bool:
        return self.every_entry or has_task_changed or self._imports_edited_code(entry)

    def _entry(self, change: Change, judging: Task | None, changed: Task | None) -> Check | None:
        """Gives None for an entry that has no task to judge it."""
        if change.new is None:
            return Check.of_removal(change.path)
        if not (task := judging or changed):
            return None
        check = self.gatekeeper.entry(change, task, changed if judging else None)
        passed = check.run if check.status == "passed" else None
        if passed and (outside := self._outside_imports(change.old, change.new, loaded=passed.imported)):
            return _not_vouched_for(check, outside)
        return check if judging else replace(check, summary=f"{check.summary} (by a new task)")

    def _outside_imports(self, *revisions: Entry | str | None, loaded: Sequence[str] = ()) -> OutsideImports:
        # `pip install .` leaves a copy of the working tree among the installed packages.
        checkouts = [self.root, self.root / "src"]
        entries = (entry for entry in revisions if isinstance(entry, Entry))
        return {
            name: place
            for entry in entries
            for name, place in outside_imports(entry, checkouts, loaded).items()
        }

    def _imports_edited_code(self, entry: Entry | str) -> bool:
        """What it imports may import more in turn, so every edit counts but those to tasks and entries."""
        return any(
            path.parts[0] not in ROOTS or (place and (self.root / path).is_relative_to(place))
            for place in self._outside_imports(entry).values()
            if not place or self.root in place.parents
            for path in self.edited
        )


def _not_vouched_for(check: Check, outside: OutsideImports) -> Check:
    """Both revisions ran with one and the same copy of that code, so a pass says nothing about it."""
    details = (
        f"The entry {describe_outside(outside)}. The gate cannot tell what the change did to that. "
        "Declare the library's function in pyproject.toml, under [[tool.kernelcup.entries]]."
    )
    summary = f"accepted, but it imports {', '.join(outside)} from outside itself"
    return Check(check.path, "unverified", summary, details, check.run, gap="not_timed")


def _task_in(snapshot: Path, name: str) -> Task | str | None:
    """Gives the task, or why it cannot be read, or None where there is none."""
    if not ((folder := snapshot / TASKS / name) / TASK_FILE).is_file():
        return None
    return read_or_explain(snapshot, lambda: read_task_folder(folder, valid_unicode(name), snapshot))


def _task_named(name: str, collections: list[Path]) -> Task | None:
    """Finds a task as --task would, in any letter case."""
    try:
        return find_named(name, [collection for collection in collections if collection.is_dir()])
    except InputError:
        return None


def _if_changed(proposed: Task | str | None, fork: Task | str | None) -> Task | None:
    """Gives the proposed task if it differs from the fork's in something that can change a verdict."""
    if not isinstance(proposed, Task):
        return None
    demands = attrgetter("version", "timeouts_s", "unsupported")
    return None if isinstance(fork, Task) and demands(fork) == demands(proposed) else proposed
