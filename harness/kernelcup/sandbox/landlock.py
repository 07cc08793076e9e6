"""Confines a process with Landlock, on machines that give ordinary users no namespaces."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelcup.sandbox.linux import PR_SET_NO_NEW_PRIVS, call, prctl
from kernelcup.sandbox.view import FileView

SYS_CREATE_RULESET, SYS_ADD_RULE, SYS_RESTRICT_SELF = 444, 445, 446
ASK_FOR_VERSION, RULE_PATH_BENEATH = 1, 1

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, TRUNCATE = 1 << 0, 1 << 1, 1 << 2, 1 << 3, 1 << 14
REMOVE_FILE, MAKE_FILE = 1 << 5, 1 << 8
READ = EXECUTE | READ_FILE | READ_DIR
FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE
# These are all rights up to TRUNCATE. Ioctls stay unrestricted, since the GPU needs them.
ALL_RIGHTS = (1 << 15) - 1
TCP_BIND_AND_CONNECT = ABSTRACT_SOCKETS_AND_SIGNALS = 0b11

# Before this version a file could be truncated whatever the rules said.
FILES_ABI = 3
TCP_ABI = 4
SIGNALS_ABI = 6


def abi() -> int:
    try:
        return call("syscall", SYS_CREATE_RULESET, None, 0, ASK_FOR_VERSION)
    except OSError:
        return 0


def restrict(view: FileView) -> None:
    version = abi()
    network = TCP_BIND_AND_CONNECT if version >= TCP_ABI else 0
    scopes = ABSTRACT_SOCKETS_AND_SIGNALS if version >= SIGNALS_ABI else 0
    handled = (ctypes.c_uint64 * 3)(ALL_RIGHTS, network, scopes)
    ruleset = call("syscall", SYS_CREATE_RULESET, handled, ctypes.sizeof(handled), 0)
    for paths, rights in (
        ([*_around(view.readable, view.hidden), Path("/proc")], READ),
        # Python lists a folder before it imports from it.
        (view.readable, READ_DIR),
        ([*view.devices, view.threads], READ | WRITE_FILE | TRUNCATE),
        # multiprocessing keeps its locks there. Other programs' files in that folder cannot be listed.
        (view.semaphores, MAKE_FILE | REMOVE_FILE | READ_FILE | WRITE_FILE | TRUNCATE),
        ([view.scratch, *view.writable], ALL_RIGHTS),
    ):
        for path in paths:
            if granted := rights if path.is_dir() else rights & FILE_RIGHTS:
                _allow(ruleset, path, granted)
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    call("syscall", SYS_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _around(paths: Iterable[Path], hidden: list[Path]) -> Iterator[Path]:
    """Landlock can only allow, so a secret is hidden by allowing all that lies beside it."""
    for path in paths:
        if not any(secret.is_relative_to(path) for secret in hidden):
            yield path
        elif path not in hidden and path.is_dir():
            yield from _around((child for child in path.iterdir() if not child.is_symlink()), hidden)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    # A file beside a secret may be gone by now.
    with contextlib.suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_PATH)
        call("syscall", SYS_ADD_RULE, ruleset, RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        # /proc forgets an entry that nobody holds, and the rule with it.
        if not path.is_relative_to("/proc"):
            os.close(descriptor)
