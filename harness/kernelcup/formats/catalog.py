"""Finds a task by its path or its name."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelcup.formats.entries import is_ignored
from kernelcup.formats.flashinfer.definitions import SOL_DEFINITION, name_of_definition, read_definition
from kernelcup.formats.gpumode.folders import TASK_FILE, board_names, read_task_folder
from kernelcup.formats.kernelbench.problems import names_of, problems_in, read_problem, split_settings
from kernelcup.formats.text import valid_unicode
from kernelcup.model.errors import InputError, suggestion
from kernelcup.model.submission import NAME_CHARACTERS
from kernelcup.model.task import Task

MAX_DEPTH = 4


class Listing(NamedTuple):
    name: str
    path: Path
    aliases: tuple[str, ...] = ()
    settings: str = ""

    def with_settings(self, more: str) -> "Listing":
        return self._replace(settings=",".join(filter(None, [self.settings, more])))

    def read(self) -> Task:
        if self.path.suffix.lower() == ".py" and not self.path.is_dir():
            return read_problem(self.path, self.settings)
        if self.settings:
            raise InputError(f"{self.path} takes no settings after `@`: only KernelBench problems do.")
        return read_task_folder(self.path, self.name) if self.path.is_dir() else read_definition(self.path)


def bundled_tasks() -> Path:
    package = Path(__file__).resolve().parents[1]
    return package / "bundled/tasks" if (package / "bundled").is_dir() else package.parents[1] / "tasks"


def default_collections() -> list[Path]:
    chosen = [Path(name) for name in os.environ.get("KERNELCUP_TASKS", "").split(os.pathsep) if name]
    return chosen + [folder for folder in (Path("tasks"), bundled_tasks()) if folder.is_dir()]


def list_tasks(collection: Path) -> list[Listing]:
    name, settings = split_settings(collection)
    if not (folder := Path(name)).is_dir():
        raise InputError(f"{folder} is not a folder.")
    if (definitions := folder / "definitions").is_dir():
        paths = filter(Path.is_file, sorted(definitions.rglob("*.json")))
        return [Listing(path.stem, path, settings=settings) for path in paths]
    boards_in = functools.cache(board_names)
    return [_listing(path, boards_in).with_settings(settings) for path in _task_paths(folder, MAX_DEPTH)]


def visible_tasks(collections: Sequence[Path]) -> list[Listing]:
    """An earlier folder hides a later one's task of the same name, as it does for `find_task`."""
    listings: dict[Path, Listing] = {}
    for folder in collections:
        hidden = {listing.name for listing in listings.values()}
        listings |= {found.path: found for found in list_tasks(folder) if found.name not in hidden}
    return list(listings.values())


def task_names(collections: Sequence[Path]) -> list[str]:
    return [listing.name for collection in collections for listing in list_tasks(collection)]


def find_task(given: str | Path, collections: Sequence[Path] = (), hint: str | None = None) -> Task:
    """Takes a name, a path, or a name beneath a collection's path. In a bare collection, finds `hint`."""
    name, settings = split_settings(given)
    try:
        return _locate(name, collections, hint).with_settings(settings).read()
    except OSError as error:
        raise InputError(f"The task '{name[:NAME_CHARACTERS]}' cannot be read: {error.strerror}.") from None


def _locate(given: str, collections: Sequence[Path], hint: str | None) -> Listing:
    path = Path(given)
    if path.name == TASK_FILE:
        path = path.parent
    if (path / TASK_FILE).is_file() or (path.suffix.lower() == ".py" and path.is_file()):
        return _listing(path, board_names)
    if (path / SOL_DEFINITION).is_file():
        path /= SOL_DEFINITION
    if path.is_file():
        if path.suffix.lower() != ".json":
            raise InputError(
                f"{path} is not a task: expected a folder with a {TASK_FILE}, a definition's JSON "
                "or a KernelBench problem."
            )
        return Listing(path.stem, path)
    if path.is_dir() and list_tasks(path):
        if hint is None:
            raise InputError(
                f"{path} holds several tasks. Choose one as {path}/NAME; `tasks {path}` lists them."
            )
        return _search(hint, [path])
    if os.sep in given:
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"{path} is not a task: there is no {path / TASK_FILE}.")
        return _search(path.name, [path.parent])
    return _search(given, [*collections, *default_collections()])


def find_hinted(hint: str | None, collections: Sequence[Path]) -> Task:
    """Finds the task that an entry's directive names. An entry must never get to choose a path."""
    if hint is None:
        raise InputError("Give a task with --task, or begin the entry with `#!POPCORN leaderboard NAME`.")
    return find_named(hint, [*collections, *default_collections()])


def find_named(name: str, collections: Sequence[Path]) -> Task:
    """Takes no settings from the name, since an entry may have chosen it."""
    return _search(name, collections).read()


def _search(name: str, collections: Sequence[Path]) -> Listing:
    wanted, known = name.strip().casefold(), []
    for listings in map(list_tasks, collections):
        matches = (
            [listing for listing in listings if listing.name == name]
            or [listing for listing in listings if listing.name.casefold() == wanted]
            or [listing for listing in listings if listing.path.name.casefold() == wanted]
            or [listing for listing in listings if wanted in map(str.casefold, listing.aliases)]
        )
        # Each of SOL-ExecBench's examples brings its own copy of its problem.
        if len(matches) > 1 and len({match.read().version for match in matches}) > 1:
            raise InputError(f"'{name}' could be {' or '.join(str(m.path) for m in matches)}. Give the path.")
        if matches:
            return matches[0]
        known += [listing.name for listing in listings]
    raise InputError(f"There is no task '{name}'.{suggestion(name, known) or ' `tasks` lists them.'}")


def _task_paths(folder: Path, depth: int) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        if (folder / TASK_FILE).is_file():
            yield folder
        elif (folder / SOL_DEFINITION).is_file():
            yield folder / SOL_DEFINITION
        elif depth:
            yield from problems_in(folder, is_collection=depth == MAX_DEPTH)
            for child in sorted(folder.iterdir()):
                if child.is_dir() and not is_ignored(child.name):
                    yield from _task_paths(child, depth - 1)
                elif child.suffix == ".json" and child.is_file() and name_of_definition(child):
                    yield child


def _listing(path: Path, boards_in: Callable[[Path], dict[Path, str]]) -> Listing:
    if path.suffix == ".json" and not path.is_dir():
        saved_as = valid_unicode(path.resolve().parent.name if path.name == SOL_DEFINITION else path.stem)
        return Listing(name_of_definition(path) or saved_as, path, aliases=(saved_as,))
    if not path.is_dir():
        names = names_of(path)
        return Listing(names[0], path, aliases=names[1:])
    resolved = path.resolve()
    boards = (boards_in(parent).get(resolved) for parent in resolved.parents[:2])
    return Listing(next(filter(None, boards), valid_unicode(resolved.name)), path)
