"""Between the runner, the fork server, and the supervisor of each process that it forks."""

from typing import Literal

from msgspec import Struct

Limit = Literal["memory", "processes", "output"]
MAX_PROCESSES = 256
MAX_OUTPUT_BYTES = 64 << 20


class Ready(Struct, frozen=True):
    versions: dict[str, str]
    missing_protections: tuple[str, ...]


class Spawn(Struct, frozen=True, kw_only=True):
    """Comes with two sockets: the new process's own, and its supervisor's lifeline."""

    role: Literal["judge", "worker", "replayer"]
    memory_limit_bytes: int
    sees_gpu: bool = True
    home: str | None = None
    """A writable folder that outlives the process."""
    readable: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    """These paths are resolved, since the fork server works in another folder than the runner."""
    variables: dict[str, str] = {}


class Ended(Struct, frozen=True, kw_only=True):
    returncode: int | None = None
    """Negative for a signal. None if the supervisor ended it."""
    exceeded: Limit | None = None
    output: str = ""
