"""What a store knows of its contest: the rules, the teams and the published final."""

import os
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from kernelcup.model.python import StrEnum
from kernelcup.model.submission import moment
from kernelcup.results.store import Store, Summary

Time = Annotated[datetime, Meta(tz=True)]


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


class Schedule(Struct, frozen=True):
    start: Time | None = None
    freeze: Time | None = None
    deadline: Time | None = None

    def phase(self, at: datetime | None = None) -> Phase:
        at = at or datetime.now(timezone.utc)
        if self.start and at < self.start:
            return Phase.UPCOMING
        if self.deadline and at > self.deadline:
            return Phase.ENDED
        return Phase.FROZEN if self.freeze and at >= self.freeze else Phase.RUNNING

    def is_before_freeze(self, received: str) -> bool:
        return self.freeze is None or moment(received) < self.freeze


class Rules(Struct, frozen=True, kw_only=True):
    """All of a contest's file that bears on its results. It holds no hidden case."""

    name: str
    schedule: Schedule = Schedule()
    versions: dict[str, str]
    """The present version of each task, in the contest's order."""
    final_versions: dict[str, str] = {}
    """The version of each task with its hidden cases. A server that only shares a machine has none."""
    public_sources: bool = True
    """Whether everyone may read the ranked entries once the contest is over."""


class Team(NamedTuple):
    key: str
    name: str
    is_organiser: int
    banned_for: str | None


class PublishedFinal(NamedTuple):
    number: int
    published: str
    runs: list[Summary]


def stored_rules(store: Store) -> Rules | None:
    for (document,) in store.query("SELECT rules FROM contests ORDER BY number DESC LIMIT 1"):
        with store.naming_errors():
            rules: Rules | None = msgspec.json.decode(document, type=Rules | None)
            return rules
    return None


def record_rules(store: Store, rules: Rules | None, file: Path | None = None) -> None:
    """From now on every command that reads the store follows these rules, and hides the file from entries."""
    store.put("contests", rules=rules or "null", file=file and os.fsencode(file.resolve()))


def teams_by_name(store: Store) -> dict[str, Team]:
    """Gives each team under the key of its own name and of each member's."""
    return {key: Team(*team) for key, *team in store.query("SELECT * FROM names")}


def published_final(store: Store, rules: Rules) -> PublishedFinal | None:
    """Finds the latest final that was made for this contest, and not for another round under its name.

    Such a final came after the deadline, and has an entry that was sent to one of the tasks since the start.
    """
    query = "SELECT number, published, runs FROM finals WHERE contest = :name ORDER BY number DESC"
    for number, published, run_ids in store.query(query, name=rules.name):
        runs, deadline = store.summaries(msgspec.json.decode(run_ids)), rules.schedule.deadline
        if (deadline is None or deadline <= moment(published)) and any(
            run.task in rules.final_versions
            and rules.schedule.phase(moment(run.received)) is not Phase.UPCOMING
            for run in runs
        ):
            return PublishedFinal(number, published, runs)
    return None
