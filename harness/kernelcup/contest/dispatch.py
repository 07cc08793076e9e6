"""Takes tickets to the judge, with the teams in turns, and stores what comes back."""

import itertools
import logging
import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import asdict, replace

from kernelcup.api import Judge
from kernelcup.contest.rules import Contest
from kernelcup.contest.tickets import Ticket, Tickets
from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause, Failure
from kernelcup.model.options import Choices, Limits, Options
from kernelcup.model.run import Mode, Run, Verdict
from kernelcup.protocol.jobs import Progress
from kernelcup.results.scoring import unjudged_run
from kernelcup.results.store import Store

# Other processes change the store too, and a full disk may have room again.
LOOK_AGAIN_S = 1.0
ATTEMPTS = 2

log = logging.getLogger(__name__)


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
        self._failures: Counter[int] = Counter()
        self._turns = itertools.count(1)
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
            if run.verdict is Verdict.JUDGE_ERROR and self._failures[ticket.number] + 1 < ATTEMPTS:
                self._failures[ticket.number] += 1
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
        self._last_turn[ticket.team] = next(self._turns)
        attempt.future.add_done_callback(self.wake)

    def _run_of(self, attempt: Attempt) -> Run:
        if (error := attempt.future.exception()) is None:
            run = attempt.future.result()
            if left_out := run.metadata.get("left_out"):
                note = (
                    f"These files of the archive are not sources, and were left out: {', '.join(left_out)}."
                )
                return replace(run, notes=(*run.notes, note))
            return run
        ticket = attempt.ticket
        log.error("Submission %d could not be judged.", ticket.number, exc_info=error)
        failure = Failure(Cause.JUDGE_FAILED, f"The server could not judge it: {error}")
        submission = self._store.submission(ticket.submission)
        return unjudged_run(submission, _choices(ticket), failure, ticket.task, "")


def _choices(ticket: Ticket) -> Choices:
    return msgspec.json.decode(ticket.choices, type=Choices)
