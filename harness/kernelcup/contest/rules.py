"""What an organiser has set: the tasks, the times and the limits."""

from datetime import datetime
from enum import IntEnum
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from kernelcup.model.errors import InputError, suggestion
from kernelcup.model.task import Task
from kernelcup.results.contests import Rules, Schedule

Count = Annotated[int, Meta(ge=0)]


class Reason(IntEnum):
    """Why a request is refused. The values are the statuses with which a server answers."""

    TOKEN = 401
    FORBIDDEN = 403
    NOT_FOUND = 404
    LIMIT = 429


class Refusal(InputError):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Quotas(Struct, frozen=True):
    """These limits apply to each team, over all tasks."""

    ranked_per_hour: Count | None = None
    other_per_hour: Count | None = None
    queued: Count | None = None


class Contest(Struct, frozen=True, kw_only=True):
    name: str
    tasks: dict[str, Task]
    """The tasks by name, as entrants know them."""
    final_tasks: dict[str, Task] = {}
    """The same tasks with their hidden cases."""
    schedule: Schedule = Schedule()
    quotas: Quotas = Quotas()
    public_sources: bool = True
    file: Path | None = None
    """Without a file there is no competition, only a machine that is shared."""

    @property
    def rules(self) -> Rules:
        return Rules(
            name=self.name,
            schedule=self.schedule,
            versions={name: task.version for name, task in self.tasks.items()},
            final_versions={name: task.version for name, task in self.final_tasks.items()},
            public_sources=self.public_sources,
        )

    @property
    def given_digests(self) -> set[str]:
        """Identifies the starters and baselines, which every team was given."""
        return {
            entry.digest for task in self.tasks.values() for entry in (task.baseline, task.starter) if entry
        }

    def find(self, name: str) -> Task | None:
        for task in self.tasks.values():
            if name.strip().casefold() in map(str.casefold, (task.name, *task.aliases)):
                return self.tasks.get(name, task)
        return None

    def task(self, name: str) -> Task:
        if task := self.find(name):
            return task
        hint = suggestion(name[:100], self.tasks)
        raise Refusal(Reason.NOT_FOUND, f"{self.name} has no task '{name[:100]}'.{hint}")


def in_words(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC" if time else "no set time"
