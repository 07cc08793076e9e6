"""Copies of a repository's files: at a commit, and as they are in the working tree."""

import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from kernelcup.formats.functions.libraries import CODE_SUFFIXES
from kernelcup.formats.text import valid_unicode
from kernelcup.model.errors import InputError

Content = TypeVar("Content")

TASKS = "tasks"
ENTRY_ROOTS = ("submissions", "reference")
ROOTS = (TASKS, *ENTRY_ROOTS)


class Snapshots(NamedTuple):
    base: Path
    """The branch that the change would be merged into. Its tasks and its declarations are what judges."""
    fork: Path
    """The commit where the change began, whose entries are the earlier revisions."""
    change: Path


class Commit(NamedTuple):
    name: str
    date: str
    subject: str


class Repository:
    def __init__(self, within: Path) -> None:
        self.root = within
        self.root = Path(self._git("rev-parse", "--show-toplevel").removesuffix("\n"))

    def base_and_fork(self, base: str) -> tuple[str, str]:
        """Finds the base's commit, and the last one that HEAD shares with it."""
        is_shallow = self._git("rev-parse", "--is-shallow-repository").strip() == "true"
        try:
            tip = self._git("rev-parse", "--verify", "--end-of-options", f"{base}^{{commit}}").strip()
            return tip, self._git("merge-base", tip, "HEAD").strip()
        except InputError:
            if is_shallow:
                raise InputError(
                    f"This clone is shallow, and lacks the commit where HEAD left '{base}'. Run `git fetch "
                    "--unshallow` and fetch the base, or give actions/checkout `fetch-depth: 0`."
                ) from None
            raise InputError(
                f"'{base}' is not a commit that shares history with HEAD. Was it fetched?"
            ) from None

    def head(self) -> Commit:
        """Results and other untracked files do not make the working tree dirty, unless they are code."""
        name, date, subject = self._git(
            "show", "--no-patch", "--no-show-signature", "--format=%H%n%cI%n%s"
        ).split("\n")[:3]
        is_dirty = self._git("diff", "--name-only", "HEAD", "--") or any(
            path.suffix in CODE_SUFFIXES or (path.parts[0] in ROOTS and path.suffix != ".pyc")
            for path in self._listed("ls-files", "--others", "--exclude-standard")
        )
        return Commit(f"{name}-dirty" if is_dirty else name, date, valid_unicode(subject))

    def changed_since(self, commit: str) -> list[Path]:
        """Lists the files that differ from the commit, whether or not the change is committed."""
        tracked = self._listed("diff", "--name-only", "--no-renames", commit, "--")
        return tracked + self._listed("ls-files", "--others", "--exclude-standard")

    def copy_commit(self, commit: str, folder: Path, paths: Sequence[str] = ()) -> Path:
        """Copies the whole commit, unless `paths` are given."""
        folder.mkdir()
        # The user's index stays as it is, and the change's .gitattributes cannot garble these files.
        apart = {"GIT_INDEX_FILE": str(folder.with_suffix(".index")), "GIT_WORK_TREE": str(folder)}
        self._git("read-tree", commit, variables=apart)
        names = self._git("ls-files", "-z", "--", *paths, variables=apart)
        self._git("checkout-index", "-z", "--stdin", stdin=names, variables=apart)
        return folder

    def copy_working_tree(self, folder: Path, paths: Sequence[str] = ()) -> Path:
        """Copies uncommitted work too, but not what git ignores."""
        folder.mkdir()
        for name in set(self._listed("ls-files", "--cached", "--others", "--exclude-standard", "--", *paths)):
            source = self.root / name
            if (source.is_symlink() or source.is_file()) and source.parent.resolve() == source.parent:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, folder / name, follow_symlinks=False)
        return folder

    def _listed(self, command: str, *arguments: str) -> list[Path]:
        return [Path(name) for name in self._git(command, "-z", *arguments).split("\0")[:-1]]

    def _git(self, *arguments: str, stdin: str = "", variables: dict[str, str] | None = None) -> str:
        try:
            result = subprocess.run(
                ["git", "--literal-pathspecs", "-C", self.root, *arguments],
                input=os.fsencode(stdin),
                capture_output=True,
                env=os.environ | (variables or {}),
                check=False,
            )
        except FileNotFoundError:
            raise InputError("The gate needs git, which was not found.") from None
        if result.returncode:
            raise InputError(f"git {arguments[0]} failed: {result.stderr.decode(errors='replace').strip()}")
        return os.fsdecode(result.stdout)


def read_or_explain(snapshot: Path, read: Callable[[], Content]) -> Content | str:
    """Gives what was read, or why it cannot be read, with paths as they are in the repository."""
    try:
        return read()
    except InputError as error:
        return str(error).replace(f"{snapshot}/", "")


def escaping_links(snapshot: Path) -> list[Path]:
    """Finds links that lead outside, by which a change could have any file quoted in an error."""
    paths = (Path(parent, name) for parent, folders, files in os.walk(snapshot) for name in folders + files)
    links = (path for path in paths if path.is_symlink())
    return sorted(link for link in links if not Path(os.path.realpath(link)).is_relative_to(snapshot))
