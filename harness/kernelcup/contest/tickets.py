"""The queue, as a table: a ticket for each submission that was acknowledged, and its run once it has one."""

import math
from datetime import datetime, timedelta
from typing import NamedTuple

from kernelcup.contest.roster import Member
from kernelcup.contest.rules import Quotas, Reason, Refusal
from kernelcup.model.options import Choices
from kernelcup.model.run import Mode, Run
from kernelcup.model.submission import Submission, moment, name_key
from kernelcup.results.contests import Team
from kernelcup.results.database import as_text
from kernelcup.results.store import Store

HOUR = timedelta(hours=1)
LARGEST_NUMBER = (1 << 63) - 1


class Ticket(NamedTuple):
    number: int
    submission: str
    received: str
    team: str
    """The key of the team's name."""
    member: str
    task: str
    name: str
    mode: str
    choices: str
    run: str | None
    team_name: str


class ReachedLimit(NamedTuple):
    message: str
    until: datetime | None = None
    """When the next submission is allowed, if only time stands in its way."""


class Tickets:
    def __init__(self, store: Store) -> None:
        self._store, self._database = store, store.database

    def issue(
        self, member: Member, submission: Submission, task: str, choices: Choices, quotas: Quotas
    ) -> Ticket:
        """The ticket is on the disk when this returns. A submission that has one already gets no second."""
        with self._database.transaction():
            for ticket in self._select("submission = :id", id=submission.id):
                return ticket
            received = moment(submission.received)
            if limit := self.reached_limit(quotas, member.team, received, choices.mode is Mode.LEADERBOARD):
                minutes = limit.until and math.ceil((limit.until - received).total_seconds() / 60)
                wait = f" The next is allowed in {minutes} min." if minutes else ""
                raise Refusal(Reason.LIMIT, limit.message + wait)
            self._store.receive(submission, task)
            self._database.put(
                "tickets",
                submission=submission.id,
                received=submission.received,
                team=member.team.key,
                member=member.name,
                task=task,
                name=submission.entry.name,
                mode=choices.mode,
                choices=as_text(choices),
            )
            return self._select("submission = :id", id=submission.id)[0]

    def settle(self, ticket: Ticket, run: Run) -> None:
        """The run is stored and the ticket leaves the queue in one step, so a crash cannot rank it twice."""
        with self._database.transaction():
            if self.numbered(ticket.number).run is None:
                self._store.save(run)
                query = "UPDATE tickets SET run = :run WHERE number = :number"
                self._database.query(query, run=run.id, number=ticket.number)

    def numbered(self, number: int) -> Ticket:
        if not (0 < number <= LARGEST_NUMBER and (found := self._select("number = :n", n=number))):
            raise Refusal(Reason.NOT_FOUND, f"There is no submission {number}.")
        return found[0]

    def unjudged(self) -> list[Ticket]:
        """Lists the queue, oldest first. A banned team's tickets are left out until the ban is lifted."""
        return self._select("run IS NULL AND banned_for IS NULL ORDER BY number")

    def latest(
        self, team: str | None, task: str | None, limit: int, before: int | None = None, words: str = ""
    ) -> list[Ticket]:
        """Lists tickets, newest first. Each of the words must be in their task, entry, team or sender."""
        where = f"""{"team = :team" if team else "TRUE"} AND (:task IS NULL OR task = :task)
            AND number < :before AND NOT EXISTS (SELECT 1 FROM json_each(:words) WHERE NOT
                instr(name_key(task || ' ' || tickets.name || ' ' || teams.name || ' ' || member), value))"""
        values = {
            "team": team,
            "task": task,
            "before": before or LARGEST_NUMBER,
            "words": as_text(name_key(words).split()),
        }
        return self._select(f"{where} ORDER BY number DESC LIMIT :limit", **values, limit=limit)

    def reached_limit(self, quotas: Quotas, team: Team, at: datetime, is_ranked: bool) -> ReachedLimit | None:
        """Withdrawn submissions count, or withdrawing would buy more. No limit applies to an organiser."""
        if team.is_organiser:
            return None
        query = "SELECT count(*) FROM tickets INDEXED BY unjudged WHERE run IS NULL AND team = :team"
        if quotas.queued is not None and self._database.query(query, team=team.key)[0][0] >= quotas.queued:
            return ReachedLimit(f"{team.name} is at its limit of {quotas.queued} queued. Wait for a verdict.")
        if (allowed := quotas.ranked_per_hour if is_ranked else quotas.other_per_hour) is None:
            return None
        recent = self._database.query(
            """SELECT received FROM tickets WHERE team = :team AND received > :since
               AND (mode = 'leaderboard') = :is_ranked ORDER BY received DESC""",
            team=team.key,
            since=(at - HOUR).isoformat(timespec="microseconds"),
            is_ranked=is_ranked,
        )
        if len(recent) < allowed:
            return None
        kind = "ranked" if is_ranked else "unranked"
        message = f"{team.name} is at its limit of {allowed} {kind} submissions an hour."
        return ReachedLimit(message, moment(recent[allowed - 1][0]) + HOUR if allowed else None)

    def _select(self, where: str, **values: object) -> list[Ticket]:
        query = f"SELECT tickets.*, teams.name FROM tickets JOIN teams ON team = teams.key WHERE {where}"
        return [Ticket._make(row) for row in self._database.query(query, **values)]
