"""The queue: a table with a ticket for each submission that was acknowledged, and a thread that takes the
tickets to the judge, with the teams in turns.
"""

import itertools
import logging
import math
import threading
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from kernelcup.api import Judge
from kernelcup.contest.roster import Member
from kernelcup.contest.rules import Contest, Quotas, Reason, Refusal
from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause, Failure
from kernelcup.model.options import Choices, Limits, Options
from kernelcup.model.run import Mode, Run, Verdict
from kernelcup.model.submission import Submission, moment, name_key
from kernelcup.protocol.jobs import Progress
from kernelcup.results.contests import Team
from kernelcup.results.scoring import unjudged_run
from kernelcup.results.store import Store

HOUR = timedelta(hours=1)
LARGEST_NUMBER = (1 << 63) - 1
# Other processes change the store too, and a full disk may have room again.
LOOK_AGAIN_S = 1.0
LEFT_OUT = "These files of the archive are not sources, and were left out: {}."

log = logging.getLogger(__name__)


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
    withdrawn: int


class ReachedLimit(NamedTuple):
    message: str
    until: datetime | None = None
    """When the next submission is allowed, if only time stands in its way."""


class Tickets:
    def __init__(self, store: Store) -> None:
        self._store = store

    def issue(
        self, member: Member, submission: Submission, task: str, choices: Choices, quotas: Quotas
    ) -> Ticket:
        """The ticket is on the disk when this returns. A submission that has one already gets no second."""
        with self._store.transaction():
            for ticket in self._select("submission = :id", id=submission.id):
                return ticket
            received = moment(submission.received)
            if limit := self.reached_limit(quotas, member.team, received, choices.mode is Mode.LEADERBOARD):
                minutes = limit.until and math.ceil((limit.until - received).total_seconds() / 60)
                wait = f" The next is allowed in {minutes} min." if minutes else ""
                raise Refusal(Reason.LIMIT, limit.message + wait)
            self._store.receive(submission, task)
            self._store.put(
                "tickets",
                submission=submission.id,
                received=submission.received,
                team=member.team.key,
                member=member.name,
                task=task,
                name=submission.entry.name,
                mode=choices.mode,
                choices=choices,
            )
            return self._select("submission = :id", id=submission.id)[0]

    def settle(self, ticket: Ticket, run: Run) -> None:
        """The run is stored and the ticket leaves the queue in one step, so a crash cannot rank it twice."""
        with self._store.transaction():
            if self.numbered(ticket.number).run is None:
                self._store.save(run)
                query = "UPDATE tickets SET run = :run WHERE number = :number"
                self._store.query(query, run=run.id, number=ticket.number)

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
                instr(name_key(task || ' ' || tickets.name || ' ' || teams.name || ' ' || member), value))
            ORDER BY number DESC LIMIT :limit"""
        values = {"team": team, "task": task, "before": before or LARGEST_NUMBER, "limit": limit}
        return self._select(where, **values, words=name_key(words).split())

    def reached_limit(self, quotas: Quotas, team: Team, at: datetime, is_ranked: bool) -> ReachedLimit | None:
        """Withdrawn submissions count, or withdrawing would buy more. No limit applies to an organiser."""
        if team.is_organiser:
            return None
        query = "SELECT count(*) FROM tickets INDEXED BY unjudged WHERE run IS NULL AND team = :team"
        if quotas.queued is not None and self._store.query(query, team=team.key)[0][0] >= quotas.queued:
            return ReachedLimit(f"{team.name} is at its limit of {quotas.queued} queued. Wait for a verdict.")
        if (allowed := quotas.ranked_per_hour if is_ranked else quotas.other_per_hour) is None:
            return None
        recent = self._store.query(
            """SELECT received FROM tickets WHERE team = :team AND received > :since
               AND (mode = 'leaderboard') = :is_ranked ORDER BY received DESC""",
            team=team.key,
            since=at - HOUR,
            is_ranked=is_ranked,
        )
        if len(recent) < allowed:
            return None
        kind = "ranked" if is_ranked else "unranked"
        message = f"{team.name} is at its limit of {allowed} {kind} submissions an hour."
        return ReachedLimit(message, moment(recent[allowed - 1][0]) + HOUR if allowed else None)

    def _select(self, where: str, **values: object) -> list[Ticket]:
        query = f"""SELECT tickets.*, teams.name,
                    EXISTS (SELECT 1 FROM withdrawn WHERE submission = tickets.submission)
                    FROM tickets JOIN teams ON team = teams.key WHERE {where}"""
        return [Ticket._make(row) for row in self._store.query(query, **values)]


@dataclass
class Attempt:
    ticket: Ticket
    future: Future[Run] = field(default_factory=Future)
    progress: Progress | None = None
    """This is None while the attempt waits for a device."""


class Dispatcher:
    """All that must outlive the process is in the tickets: after a crash, an unjudged one starts again."""

    def __init__(self, contest: Contest, store: Store, judge: Judge, limits: Limits) -> None:
        self._contest, self._store, self._judge, self._limits = contest, store, judge, limits
        self._tickets = Tickets(store)
        self._attempts: dict[int, Attempt] = {}
        self._retried: set[int] = set()
        self._last_turn: Counter[str] = Counter()
        self._places: dict[int, int] = {}
        self._changed, self._is_closing = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="kernelcup-dispatcher")

    def start(self) -> None:
        # An empty entry warms the judge, so that the first entrant does not wait for torch's import.
        for task in itertools.islice(self._contest.tasks.values(), 1):
            self._judge.submit("", Options(mode=Mode.TEST, **asdict(self._limits)), task=task)
        self._thread.start()

    def close(self) -> None:
        self._is_closing = True
        self.wake()
        self._thread.join()

    def wake(self, *_: object) -> None:
        self._changed.set()

    def progress(self, ticket: Ticket) -> Progress | None:
        attempt = self._attempts.get(ticket.number)
        return attempt.progress if attempt else None

    def place(self, ticket: Ticket) -> int:
        """Gives a ticket's place among those that wait, counted from 1."""
        places = self._places
        return places.get(ticket.number, len(places) + 1)

    def _work(self) -> None:
        while not self._is_closing:
            self._changed.clear()
            try:
                self._settle_finished()
                self._hand_out()
            except Exception as error:
                log.error("The queue is held up: %s", error, exc_info=not isinstance(error, InputError))
            self._changed.wait(LOOK_AGAIN_S)

    def _settle_finished(self) -> None:
        for attempt in [attempt for attempt in self._attempts.values() if attempt.future.done()]:
            ticket, run = attempt.ticket, self._run_of(attempt)
            if run.verdict is Verdict.JUDGE_ERROR and ticket.number not in self._retried:
                self._retried.add(ticket.number)
            else:
                self._tickets.settle(ticket, run)
                log.info("Submission %d by %s on %s: %s", ticket.number, run.author, run.task, run.verdict)
            del self._attempts[ticket.number]

    def _hand_out(self) -> None:
        """Inside the judge nobody overtakes, so a team gets no more places there than there are devices."""
        unstarted = [ticket for ticket in self._tickets.unjudged() if ticket.number not in self._attempts]
        held = Counter(attempt.ticket.team for attempt in self._attempts.values())
        later = []
        if unstarted:
            capacity = self._judge.capacity
            for ticket in self._in_turns(unstarted):
                if held.total() < capacity.width and held[ticket.team] < capacity.device_count:
                    self._begin(ticket)
                    held[ticket.team] += 1
                else:
                    later.append(ticket)
        waiting = [attempt.ticket for attempt in self._attempts.values() if attempt.progress is None]
        self._places = {ticket.number: place for place, ticket in enumerate(waiting + later, 1)}

    def _in_turns(self, tickets: list[Ticket]) -> list[Ticket]:
        """Orders the tickets in rounds of one for each team. The team that has waited longest goes first."""
        seen: Counter[str] = Counter()
        rounds = {}
        for ticket in tickets:
            rounds[ticket.number] = seen[ticket.team]
            seen[ticket.team] += 1
        return sorted(tickets, key=lambda ticket: (rounds[ticket.number], self._last_turn[ticket.team]))

    def _begin(self, ticket: Ticket) -> None:
        submission, attempt = self._store.submission(ticket.submission), Attempt(ticket)

        def on_progress(progress: Progress) -> None:
            has_begun, attempt.progress = attempt.progress is not None, progress
            if not has_begun:
                self.wake()

        try:
            options = Options(**asdict(_choices(ticket)), **asdict(self._limits))
            task = self._contest.task(ticket.task)
            attempt.future = self._judge.submit(submission, options, task=task, on_progress=on_progress)
        except InputError as error:
            attempt.future.set_exception(error)
        self._attempts[ticket.number] = attempt
        self._last_turn[ticket.team] = time.monotonic_ns()
        attempt.future.add_done_callback(self.wake)

    def _run_of(self, attempt: Attempt) -> Run:
        if (error := attempt.future.exception()) is None:
            run = attempt.future.result()
            if left_out := run.metadata.get("left_out"):
                return replace(run, notes=(*run.notes, LEFT_OUT.format(", ".join(left_out))))
            return run
        ticket = attempt.ticket
        log.error("Submission %d could not be judged.", ticket.number, exc_info=error)
        failure = Failure(Cause.JUDGE_FAILED, f"The server could not judge it: {error}")
        submission = self._store.submission(ticket.submission)
        return unjudged_run(submission, _choices(ticket), failure, ticket.task, "")


def _choices(ticket: Ticket) -> Choices:
    return msgspec.json.decode(ticket.choices, type=Choices)
