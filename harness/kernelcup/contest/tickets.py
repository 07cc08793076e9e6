"""The queue, as a table: a ticket for each submission that was acknowledged, and its run once it has one."""

import math
from datetime import timedelta
from typing import NamedTuple

import msgspec

from kernelcup.contest.roster import Member
from kernelcup.contest.rules import Quotas, Reason, Refusal, moment
from kernelcup.model.options import Choices
from kernelcup.model.run import Mode, Run
from kernelcup.model.submission import Submission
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
    verdict: str | None
    score_us: float | None
    device: str | None
    withdrawn: bool


class Tickets:
    def __init__(self, store: Store) -> None:
        self._store, self._database = store, store.database

    def issue(
        self, member: Member, submission: Submission, task: str, choices: Choices, quotas: Quotas
    ) -> Ticket:
        """The ticket is on the disk when this returns."""
        with self._database.transaction():
            self._enforce(quotas, member, submission.received, choices.mode is Mode.LEADERBOARD)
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
                choices=msgspec.json.encode(choices).decode(),
            )
            return self._select("tickets.submission = :id", id=submission.id)[0]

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

    def latest(self, team: str | None, task: str | None, limit: int) -> list[Ticket]:
        where = f"{'team = :team' if team else 'TRUE'} AND (:task IS NULL OR tickets.task = :task)"
        return self._select(f"{where} ORDER BY number DESC LIMIT :limit", team=team, task=task, limit=limit)

    def _enforce(self, quotas: Quotas, member: Member, received: str, is_ranked: bool) -> None:
        """Withdrawn submissions count, or withdrawing would buy more."""
        team = member.team
        query = "SELECT count(*) FROM tickets INDEXED BY unjudged WHERE run IS NULL AND team = :team"
        if quotas.queued is not None and self._database.query(query, team=team.key)[0][0] >= quotas.queued:
            message = f"{team.name} is at its limit of {quotas.queued} queued submissions. Wait for one."
            raise Refusal(Reason.LIMIT, message)
        allowed = quotas.ranked_per_hour if is_ranked else quotas.other_per_hour
        if allowed is None:
            return
        since = moment(received) - HOUR
        recent = self._database.query(
            """SELECT received FROM tickets WHERE team = :team AND received > :since
               AND (mode = 'leaderboard') = :is_ranked ORDER BY received DESC""",
            team=team.key,
            since=since.isoformat(timespec="microseconds"),
            is_ranked=is_ranked,
        )
        if len(recent) >= allowed:
            kind = "ranked" if is_ranked else "unranked"
            message = f"{team.name} is at its limit of {allowed} {kind} submissions an hour."
            if allowed:
                minutes = math.ceil((moment(recent[allowed - 1][0]) - since).total_seconds() / 60)
                message += f" The next is allowed in {minutes} min."
            raise Refusal(Reason.LIMIT, message)

    def _select(self, where: str, **values: object) -> list[Ticket]:
        query = f"""SELECT tickets.*, teams.name, verdict, score_us, device,
                    EXISTS (SELECT 1 FROM withdrawn WHERE submission = tickets.submission)
                    FROM tickets JOIN teams ON team = key LEFT JOIN runs ON run = id WHERE {where}"""
        return [Ticket._make(row) for row in self._database.query(query, **values)]
