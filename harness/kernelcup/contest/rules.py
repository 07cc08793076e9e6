"""What an organiser has set: the tasks, the times and the limits."""

from datetime import UTC, datetime
from enum import IntEnum, StrEnum
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from kernelcup.model.errors import InputError, suggestion
from kernelcup.model.task import Task

Count = Annotated[int, Meta(ge=0)]


class Reason(IntEnum):
    """Why a request is refused. The values are the statuses with which a server answers."""

    TOKEN = 401
    FORBIDDEN = 403
    NOT_FOUND = 404
    SIZE = 413
    LIMIT = 429


class Refusal(InputError):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Phase(StrEnum):
    UPCOMING = "upcoming"
    RUNNING = "running"
    FROZEN = "frozen"
    ENDED = "ended"
    FINAL = "final"
    """The final has been published."""

    @property
    def is_over(self) -> bool:
        return self in (Phase.ENDED, Phase.FINAL)


class Quotas(Struct, frozen=True):
    """These limits apply to each team, over all tasks."""

    ranked_per_hour: Count | None = None
    other_per_hour: Count | None = None
    queued: Count | None = None


class Schedule(Struct, frozen=True):
    start: datetime | None = None
    freeze: datetime | None = None
    deadline: datetime | None = None

    def phase(self, at: datetime) -> Phase:
        if self.start and at < self.start:
            return Phase.UPCOMING
        if self.deadline and at > self.deadline:
            return Phase.ENDED
        return Phase.FROZEN if self.freeze and at >= self.freeze else Phase.RUNNING

    def counts(self, received: str) -> bool:
        return self.phase(moment(received)) in (Phase.RUNNING, Phase.FROZEN)

    def is_before_freeze(self, received: str) -> bool:
        return self.freeze is None or moment(received) < self.freeze


class Contest(Struct, frozen=True, kw_only=True):
    name: str
    tasks: dict[str, Task]
    """The tasks by name, as entrants know them."""
    final_tasks: dict[str, Task] = {}
    """The same tasks with their hidden cases."""
    schedule: Schedule = Schedule()
    quotas: Quotas = Quotas()
    file: Path | None = None
    """Without a file there is no competition, only a machine that is shared."""

    def task(self, name: str) -> Task:
        for task in self.tasks.values():
            if name.strip().casefold() in map(str.casefold, (task.name, *task.aliases)):
                return self.tasks.get(name, task)
        hint = suggestion(name[:100], self.tasks)
        raise Refusal(Reason.NOT_FOUND, f"{self.name} has no task '{name[:100]}'.{hint}")


def moment(text: str) -> datetime:
    """Reads a time, which is in UTC where no zone is given."""
    parsed = datetime.fromisoformat(text)
    return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def in_words(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC" if time else "no set time"
