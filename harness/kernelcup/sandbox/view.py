"""The part of the file system that a confined process may see."""

import functools
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kernelcup.protocol.processes import Spawn

SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/opt", "/sys", "/nix/store")
# Only these parts of /etc are visible, since root could read the machine's secrets in the rest.
SETTINGS = ("alternatives", "group", "ld.so.*", "localtime", "nsswitch.conf", "os-release", "passwd")
DEVICES = ("null", "zero", "full", "random", "urandom")
GPU_DEVICES = ("nvidia*", "dxg")
# The folders that these name are readable, and the variables themselves are passed on.
PATH_VARIABLES = (
    *("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"),
    *("CUDA_HOME", "CUDA_PATH", "CUDNN_HOME", "CUDNN_PATH", "CUTLASS_PATH", "CUTLASS_DIR"),
    *("THUNDERKITTENS_ROOT", "THUNDERKITTENS_PATH", "MATHDX_HOME", "MATHDX_ROOT", "KERNELCUP_READABLE"),
)
COMPILERS = ("nvcc", "c++", "cc")
SEMAPHORES = Path("/dev/shm")


class FileView(NamedTuple):
    scratch: Path
    """A writable folder that is removed when the process ends."""
    writable: list[Path]
    readable: list[Path]
    devices: list[Path]
    hidden: list[Path]
    """Secrets that lie within a readable folder."""
    semaphores: list[Path]
    """The machine's /dev/shm, unless something of ours lies in it. Namespaces have one of their own."""
    threads: Path
    """Where CUDA writes its threads' names. A replayer needs all of /proc, since its children use CUDA."""


def plan_view(scratch: Path, spawn: Spawn) -> FileView:
    folders = _outermost([*_software(sys.path), *map(Path, spawn.readable)])
    # A folder that is visible under a link's name shows its secrets under that name too.
    hidden = [
        folder / secret.relative_to(folder.resolve())
        for folder in folders
        for secret in map(Path, spawn.hidden)
        if secret.is_relative_to(folder.resolve())
    ]
    ours = [scratch, *map(Path, spawn.hidden)]
    shares_semaphores = not any(path.is_relative_to(SEMAPHORES.resolve()) for path in ours)
    return FileView(
        scratch=scratch,
        writable=[Path(spawn.home)] if spawn.home else [],
        readable=folders + _matching("/etc", SETTINGS),
        devices=_matching("/dev", DEVICES + GPU_DEVICES if spawn.sees_gpu else DEVICES),
        hidden=hidden,
        threads=Path("/proc" if spawn.role == "replayer" else "/proc/self/task"),
        semaphores=[SEMAPHORES] if shares_semaphores and SEMAPHORES.is_dir() else [],
    )


def is_readable(path: Path) -> bool:
    """Whether every entry can read the path. The runner asks this, and its `sys.path` is not an entry's."""
    import_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = _software(str(Path(name).absolute()) for name in import_path if name)
    return any(map(path.resolve().is_relative_to, _outermost(folders)))


def _software(import_path: Iterable[str]) -> list[Path]:
    names = [*SYSTEM_FOLDERS, sys.prefix, sys.base_prefix]
    names += [name for folder in import_path for name in (folder, *linked_packages(folder))]
    for variable in PATH_VARIABLES:
        names += os.environ.get(variable, "").split(os.pathsep)
    paths = [Path(name) for name in names if name.startswith("/")]
    paths += [Path(found).resolve().parent.parent for found in map(shutil.which, COMPILERS) if found]
    # A home folder on one of these lists would bring its keys and tokens along.
    return [path for path in paths if not Path.home().is_relative_to(path)]


@functools.cache
def linked_packages(import_folder: str) -> list[str]:
    """Where the packages of a folder really lie, if they are installed as links, as by uv, Spack or Bazel."""
    if not os.access(folder := Path(import_folder), os.R_OK):
        return []
    is_installation = any(folder.glob("*.dist-info"))
    # In a project's own folder, a link that is no package may lead to data that an entry must not see.
    entries = folder.glob("*") if is_installation else (path.parent for path in folder.glob("*/__init__.py"))
    targets = [entry.resolve() for entry in entries if entry.is_symlink()]
    # Where each file is a link of its own, a package's metadata shows where all of its files lie.
    targets += [
        path.resolve().parents[1] for path in folder.glob("*.dist-info/METADATA") if path.is_symlink()
    ]
    return list(map(str, targets))


def _outermost(paths: Iterable[Path]) -> list[Path]:
    """Lists a link's target too, since a link that is visible may lead to a folder that is not."""
    names = {name for path in paths if os.access(path, os.R_OK) for name in (path, path.resolve())}
    return sorted(name for name in names if names.isdisjoint(name.parents))


def _matching(folder: str, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(Path(folder).glob(pattern)) if path.exists()]
