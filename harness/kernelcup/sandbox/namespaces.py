"""Confines a process to its own users, processes, network and file system."""

import ctypes
import fcntl
import os
import platform
import socket
import struct
from pathlib import Path

from kernelcup.sandbox.linux import call
from kernelcup.sandbox.view import FileView

CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWUSER = 0x20000, 0x8000000, 0x10000000
CLONE_NEWPID, CLONE_NEWNET = 0x20000000, 0x40000000
MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_BIND, MS_REC, MS_PRIVATE = 0x2, 0x4, 0x8, 0x1000, 0x4000, 0x40000
MNT_DETACH, MOUNT_ATTR_RDONLY, AT_FDCWD, AT_RECURSIVE = 2, 1, -100, 0x8000
SYS_MOUNT_SETATTR = 442
SYS_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
SIOCSIFFLAGS, IFF_UP = 0x8914, 1

SCRATCH_OPTIONS = "size=4g"
# The rest of /proc stays writable, because CUDA names its threads there.
KERNEL_CONTROLS = ("sys", "sysrq-trigger", "irq", "bus", "fs", "driver")
DEVICE_LINKS = {"fd": "fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}


def detach() -> None:
    """The caller's next child is the first of a new family of processes, which ends when it does."""
    user, group = os.geteuid(), os.getegid()
    call("unshare", CLONE_NEWUSER | CLONE_NEWPID)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def isolate(view: FileView) -> None:
    """The first process of the new family calls this, to leave the machine's files and network behind."""
    call("unshare", CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC)
    _mount("none", Path("/"), None, MS_REC | MS_PRIVATE)
    root = view.scratch
    _mount("tmpfs", root, "tmpfs")
    _furnish(root, view)
    os.chdir(root)
    call("syscall", SYS_PIVOT_ROOT[platform.machine()], b".", b".")
    call("umount2", b".", MNT_DETACH)
    os.chdir("/")
    _make_read_only(Path("/"), recursive=False)
    # This loopback is the process's own: nothing of the machine's listens on it.
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def _furnish(root: Path, view: FileView) -> None:
    def inside(path: Path | str) -> Path:
        return root / Path(path).relative_to("/")

    def make_scratch(folder: Path | str) -> None:
        inside(folder).mkdir(parents=True, exist_ok=True)
        _mount("tmpfs", inside(folder), "tmpfs", MS_NOSUID | MS_NODEV, SCRATCH_OPTIONS)

    make_scratch("/tmp")
    make_scratch("/dev/shm")
    for path in [*view.readable, *view.devices]:
        _bind(path, inside(path))
        _make_read_only(inside(path))
    # TMPDIR may lie within a readable folder, which would cover this one if it came later.
    make_scratch(view.scratch)
    for path in view.hidden:
        if path.is_dir():
            _mount("tmpfs", inside(path), "tmpfs", options="size=4k")
        elif path.exists():
            _bind(Path(os.devnull), inside(path))
    for path in view.writable:
        _bind(path, inside(path))
    inside("/proc").mkdir()
    _mount("proc", inside("/proc"), "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)
    for path in (inside("/proc") / name for name in KERNEL_CONTROLS):
        if path.exists():
            _bind(path, path)
            _make_read_only(path)
    for name, target in DEVICE_LINKS.items():
        inside(f"/dev/{name}").symlink_to(f"/proc/self/{target}")


def _bind(source: Path, target: Path) -> None:
    if not target.exists():
        (target if source.is_dir() else target.parent).mkdir(parents=True, exist_ok=True)
        if not source.is_dir():
            target.touch()
    _mount(str(source), target, None, MS_BIND | MS_REC)


def _mount(source: str, target: Path, kind: str | None, flags: int = 0, options: str = "") -> None:
    call("mount", os.fsencode(source), bytes(target), kind and kind.encode(), flags, options.encode())


def _make_read_only(path: Path, recursive: bool = True) -> None:
    attributes = (ctypes.c_uint64 * 4)(MOUNT_ATTR_RDONLY)
    flags = AT_RECURSIVE if recursive else 0
    call("syscall", SYS_MOUNT_SETATTR, AT_FDCWD, bytes(path), flags, attributes, ctypes.sizeof(attributes))
