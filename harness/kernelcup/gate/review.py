"""Takes a change through the gate, task by task."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from kernelcup.formats.catalog import bundled_tasks, find_named
from kernelcup.formats.gpumode.folders import TASK_FILE, read_task_folder
from kernelcup.formats.text import valid_unicode
from kernelcup.gate.changes import Change, changes_between, entries_of, strays, task_folders
from kernelcup.gate.checks import Check, Checker, not_vouched_for
from kernelcup.gate.library import Library
from kernelcup.gate.outside import Outside
from kernelcup.gate.snapshots import ROOTS, TASKS, Repository, Snapshots, escaping_links
from kernelcup.gate.table import PROJECT_FILE, declared_in
from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.model.task import Task


def review(
    repository: Repository, base: str, checker: Checker, collections: Sequence[Path]
) -> Iterator[Check]:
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
        yield from _remove_escaping_links(snapshots)
        # Only a library needs all of its files, and its links may lead anywhere among them.
        if any(map(declared_in, snapshots)):
            trees = snapshots._replace(
                fork=repository.copy_commit(fork, folder / "whole-fork"),
                change=repository.copy_working_tree(folder / "whole-change"),
            )
        searched = _in_order_of_trust(inner, snapshots.base)
        library, outside = Library(snapshots, trees), Outside(repository, fork)
        for check in _Review(snapshots, library, outside, checker, searched).checks():
            yield _presentable(check, snapshots)


def exit_code(checks: Sequence[Check], allow_unverified: bool) -> int:
    statuses = {check.status for check in checks}
    if "failed" in statuses:
        return 1
    return 3 if "unverified" in statuses and not allow_unverified else 0


def _within(collection: Path, repository: Repository) -> Path | None:
    path = collection.resolve()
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
            summary = "a link that leaves the tasks and entries"
            yield Check(path=valid_unicode(str(path)), status="failed", summary=summary)
        link.unlink()
    for link in escaping_links(snapshots.fork):
        link.unlink()


class _Review:
    def __init__(
        self,
        snapshots: Snapshots,
        library: Library,
        outside: Outside,
        checker: Checker,
        collections: list[Path],
    ) -> None:
        self._snapshots, self._library, self._outside = snapshots, library, outside
        self._checker, self._collections = checker, collections

    def checks(self) -> Iterator[Check]:
        _, fork, change = self._snapshots
        for stray in sorted(strays(change) - strays(fork)):
            yield Check(path=stray, status="failed", summary="an entry must lie in the folder of its task")
        if fault := self._library.fault:
            yield Check(path=PROJECT_FILE, status="failed", summary="unreadable", details=fault)
        for name in sorted(task_folders(change, *ROOTS) | task_folders(fork, *ROOTS) | self._library.tasks):
            yield from self._task(name)

    def _task(self, name: str) -> Iterator[Check]:
        path = f"{TASKS}/{name}"
        base, fork, proposed = (_task_in(snapshot, name) for snapshot in self._snapshots)
        judging = base if isinstance(base, Task) else _task_named(name, self._collections)
        changed = proposed if isinstance(proposed, Task) and _meaning(proposed) != _meaning(fork) else None
        if changed:
            yield self._checker.task(path, changed, "a changed task" if judging else "a new task")
        elif isinstance(proposed, str) and proposed != fork:
            yield Check(path=path, status="failed", summary="unreadable", details=proposed)
        elif proposed is None and fork is not None:
            yield Check(path=path, status="deleted", summary="deleted")

        def is_touched(entry: Entry) -> bool:
            return changed is not None or self._outside.may_have_changed(entry)

        before, after = entries_of(self._snapshots.fork, name), entries_of(self._snapshots.change, name)
        for change in [*changes_between(before, after, is_touched), *self._library.changes(name, is_touched)]:
            check = self._entry(change, name, judging, changed)
            if check.status == "passed" and (imports := self._outside.imports(change.old, change.new)):
                check = not_vouched_for(check, imports)
            yield check

    def _entry(self, change: Change, name: str, judging: Task | None, changed: Task | None) -> Check:
        if judging:
            return self._checker.entry(change, judging, changed)
        if changed:
            check = self._checker.entry(change, changed, None)
            return replace(check, summary=f"{check.summary} (by a new task)")
        if change.new is None:
            return Check(path=change.path, status="deleted", summary="deleted")
        return Check(path=change.path, status="failed", summary=f"there is no task '{name}' to judge it")


def _task_in(snapshot: Path, name: str) -> Task | str | None:
    """The task, or why it cannot be read, or None where there is none."""
    folder = snapshot / TASKS / name
    try:
        return (
            read_task_folder(folder, valid_unicode(name), snapshot)
            if (folder / TASK_FILE).is_file()
            else None
        )
    except InputError as error:
        return str(error).replace(f"{snapshot}/", "")


def _task_named(name: str, collections: list[Path]) -> Task | None:
    """As --task would find it, in any letter case."""
    try:
        return find_named(name, [collection for collection in collections if collection.is_dir()])
    except InputError:
        return None


def _meaning(task: Task | str | None) -> object:
    return (task.version, task.timeouts_s, task.unsupported) if isinstance(task, Task) else task
