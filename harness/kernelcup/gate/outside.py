"""Code that an entry imports, and that is in neither of its revisions."""

from kernelcup.formats.functions.libraries import PROSE_SUFFIXES
from kernelcup.formats.imports import OutsideImports, outside_imports
from kernelcup.gate.snapshots import ROOTS, Repository
from kernelcup.model.entry import Entry


class Outside:
    def __init__(self, repository: Repository, fork: str) -> None:
        self._root = repository.root
        self._changed = [path for path in repository.changed_since(fork) if path.suffix not in PROSE_SUFFIXES]

    def imports(self, *revisions: Entry | str | None) -> OutsideImports:
        # `pip install .` leaves a copy of the working tree among the installed packages.
        checkouts = [self._root, self._root / "src"]
        entries = (entry for entry in revisions if isinstance(entry, Entry))
        return {name: place for entry in entries for name, place in outside_imports(entry, checkouts).items()}

    def may_have_changed(self, entry: Entry) -> bool:
        """What it imports may import more in turn, so all counts but other entries, tasks and prose."""
        places = [place for place in self.imports(entry).values() if not place or self._root in place.parents]
        return any(
            path.relative_to(self._root).parts[0] not in ROOTS or (place and path.is_relative_to(place))
            for place in places
            for path in self._changed
        )
