"""Chooses the strongest confinement that works on this machine."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from kernelcup.model.python import StrEnum
from kernelcup.protocol.processes import Spawn
from kernelcup.sandbox import landlock, namespaces
from kernelcup.sandbox.view import plan_view


class Sandbox(StrEnum):
    NAMESPACES = "namespaces"
    LANDLOCK = "landlock"
    NONE = "none"

    @property
    def missing_protections(self) -> tuple[str, ...]:
        if self is Sandbox.NAMESPACES:
            return ()
        # Landlock stops TCP, but neither UDP nor sockets in the file system.
        if self is Sandbox.LANDLOCK:
            return ("network",) if landlock.abi() >= landlock.SIGNALS_ABI else ("network", "signals")
        return ("files", "network", "signals")


def strongest_sandbox() -> Sandbox:
    """`KERNELCUP_SANDBOX` names the strongest one that may be tried."""
    ceiling = os.environ.get("KERNELCUP_SANDBOX", Sandbox.NAMESPACES)
    if ceiling not in (Sandbox.LANDLOCK, Sandbox.NONE) and _namespaces_work():
        return Sandbox.NAMESPACES
    if ceiling != Sandbox.NONE and landlock.abi() >= landlock.FILES_ABI:
        return Sandbox.LANDLOCK
    return Sandbox.NONE


def succeeds_in_child(trial: Callable[[], object]) -> bool:
    """Runs a trial in a process that is then thrown away. It fails by raising or by returning False."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        os._exit(trial() is False)
    finally:
        os._exit(1)


def _namespaces_work() -> bool:
    # Containers and security modules refuse at different steps, so only a whole trial tells.
    def trial() -> bool:
        namespaces.detach()
        return succeeds_in_child(
            lambda: namespaces.isolate(plan_view(Path(scratch), Spawn(role="worker", memory_limit_bytes=0)))
        )

    with tempfile.TemporaryDirectory(prefix="kernelcup-") as scratch:
        return succeeds_in_child(trial)
