"""Who sent what, and when. A submission may be judged many times, and each judging is a run."""

import functools
import secrets
import unicodedata
from datetime import datetime, timezone
from typing import Any

from msgspec import Struct, field

from kernelcup.model.entry import Entry
from kernelcup.model.python import parse_iso_time

NAME_CHARACTERS = 60
# JSON that only just fits Python's stack when it is read would overflow it when its run is stored.
NESTED_LEVELS = 32


def new_id() -> str:
    return secrets.token_hex(8)


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


def moment(text: str) -> datetime:
    """Reads a time, which is in UTC where no zone is given."""
    parsed = parse_iso_time(text)
    return parsed.astimezone(timezone.utc) if parsed.tzinfo else parsed.replace(tzinfo=timezone.utc)


def is_too_deep(value: object, levels: int = NESTED_LEVELS) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_too_deep(item, levels - 1) for item in items)


class Reference(Struct, frozen=True):
    """A KernelBench problem that comes with an entry, as text."""

    source: str
    settings: str = ""
    """This is the text that follows a task's `@`."""


class Submission(Struct, frozen=True, kw_only=True):
    entry: Entry
    id: str = field(default_factory=new_id)
    received: str = field(default_factory=now)
    task: str | None = None
    """The task that its sender named, if any."""
    reference: Reference | None = None
    """Takes the place of a task."""
    metadata: dict[str, Any] = {}
    """The sender's own keys, which come back with the run."""
    unreadable: str | None = None
    """Why the entry has no files. One bad file among thousands gets a run of its own."""


@functools.lru_cache(4096)
def name_key(name: str) -> str:
    """Gives one key to the spellings of a name that differ in case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).split())
