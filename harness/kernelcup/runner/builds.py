"""Each entry's private build folder, kept between runs."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

import filelock
from typing_extensions import Self

from kernelcup.model.entry import UNFINISHED_SUFFIX, Entry, digest_of
from kernelcup.sandbox.folders import cache_folder, remove_tree
from kernelcup.sandbox.view import COMPILERS

KEPT_BUILDS = 1000
# A compiler that fails for want of room removes its half-written files, and leaves about this much.
FULL_DISK_BYTES = 64 << 20


class BuildFolder:
    """Held by one worker at a time. Unless `keep` was called, its next holder finds it empty:
    a build that was killed halfway leaves locks and truncated files that would break every later one.
    """

    def __init__(self, entry: Entry, toolchain: object) -> None:
        # A lone file's path is not in its digest, and a folder named like someone else's file would block it.
        folders = sorted({str(Path(name).parent) for name in entry.files})
        self._key = digest_of([entry.digest, folders, toolchain, _compilers()])
        self._builds = cache_folder() / "builds"

    def __enter__(self) -> Self:
        self._builds.mkdir(parents=True, exist_ok=True)
        for copy in itertools.count():
            self._slot = self._builds / f"{self._key}-{copy}"
            self._lock = _lock_of(self._slot)
            with contextlib.suppress(filelock.Timeout):
                self._lock.acquire(blocking=False)
                break
        # The worker is given only this inner folder, so it cannot mark itself as sound.
        self.path = self._slot / "home"
        try:
            (self._slot / "sound").unlink()
        except FileNotFoundError:
            remove_tree(self._slot)
            self.path.mkdir(parents=True, exist_ok=True)
            _prune(self._builds)
        (self._slot / "used").touch()
        return self

    def keep(self) -> None:
        with contextlib.suppress(OSError):
            if not any(self.path.glob(f"*{UNFINISHED_SUFFIX}")):
                (self._slot / "sound").touch()

    def damage(self) -> str | None:
        """What has happened to the folder that would fail any build."""
        if not (self._slot / "used").exists():
            return "The build cache was deleted during the run"
        if shutil.disk_usage(self._slot).free < FULL_DISK_BYTES:
            return f"The disk of the build cache, {self._builds.parent}, is full"
        return None

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def _lock_of(slot: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(slot.with_suffix(".lock"), thread_local=False)


def _compilers() -> list[object]:
    names = [*COMPILERS, *filter(None, map(os.environ.get, ("CC", "CXX")))]
    paths = [Path(found).resolve() for found in map(shutil.which, names) if found]
    return [os.environ.get("CUDA_HOME"), *((str(path), path.stat().st_mtime) for path in paths)]


def _prune(builds: Path) -> None:
    slots = [path for path in builds.iterdir() if not path.suffix]
    if len(slots) <= KEPT_BUILDS:
        return
    # Another runner may be pruning too.
    with contextlib.suppress(OSError):
        for slot in sorted(slots, key=lambda path: path.stat().st_mtime)[: KEPT_BUILDS // 10]:
            with contextlib.suppress(filelock.Timeout), _lock_of(slot).acquire(blocking=False):
                remove_tree(slot)
                slot.with_suffix(".lock").unlink(missing_ok=True)
