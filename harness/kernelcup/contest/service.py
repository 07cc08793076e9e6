"""What each visitor may do and see. Every route of a server comes through here."""

import shutil
from datetime import datetime

import msgspec
from msgspec.structs import asdict, replace

from kernelcup.api import Judge
from kernelcup.contest.dispatch import Dispatcher
from kernelcup.contest.messages import Boards, History, Overview, Status, StoredRun, Upload
from kernelcup.contest.roster import Member, Roster
from kernelcup.contest.rules import Contest, Phase, Quotas, Reason, Refusal, in_words, moment
from kernelcup.contest.scoreboard import Scoreboard
from kernelcup.contest.tickets import Ticket, Tickets
from kernelcup.formats.statements import TaskStatement, statement_of
from kernelcup.formats.uploads import checked_entry
from kernelcup.model.errors import InputError
from kernelcup.model.options import Choices, Limits, Options
from kernelcup.model.run import Run
from kernelcup.model.submission import Submission, name_key
from kernelcup.results.database import StoreUnusable
from kernelcup.results.ranking import rank
from kernelcup.results.store import Change, NoSuchRun, Store, Summary

# This much of the disk is kept free for the runs of the submissions that are already queued.
RESERVE_BYTES = 64 << 20
COMMAND_CHARACTERS = 2000


class Service:
    def __init__(self, contest: Contest, store: Store, judge: Judge, limits: Limits) -> None:
        self.contest, self.store, self.capacity = contest, store, judge.capacity
        self.roster = Roster(store)
        self.scoreboard = Scoreboard(contest, store)
        self.dispatcher = Dispatcher(contest, store, judge, limits)
        self._tickets = Tickets(store)
        self._statements = {name: statement_of(task) for name, task in contest.tasks.items()}
        self._final_statements = [statement_of(task) for task in contest.final_tasks.values()]

    def overview(self) -> Overview:
        return Overview(
            name=self.contest.name,
            phase=self.scoreboard.phase(),
            schedule=self.contest.schedule,
            limits=self.contest.quotas,
            devices=self.capacity.devices,
        )

    def statements(self, viewer: Member | None) -> list[TaskStatement]:
        return list(self._current_statements().values()) if self._sees_tasks(viewer) else []

    def statement(self, viewer: Member | None, name: str) -> TaskStatement:
        if not self._sees_tasks(viewer):
            raise self._not_started()
        return self._current_statements()[self.contest.task(name).name]

    def whole_boards(self, task: str | None) -> Boards:
        """Gives the public boards with every ranked run."""
        return Boards(
            rank(self.store, self.scoreboard.every_run(task, is_public=True)), self.scoreboard.phase()
        )

    def check_open(self, member: Member, at: datetime | None = None) -> None:
        """Refuses a member who may not send or change anything."""
        _refuse_banned(member)
        if member.team.is_organiser:
            return
        if (phase := self.scoreboard.phase(at)) is Phase.UPCOMING:
            raise self._not_started()
        if phase.is_over:
            deadline = self.contest.schedule.deadline
            why = f"the deadline was {in_words(deadline)}" if deadline else "its final has been published"
            raise Refusal(Reason.FORBIDDEN, f"{self.contest.name} is over: {why}.")

    def submit(self, member: Member, upload: Upload, received: str) -> Status:
        """Once this returns, the submission will be judged."""
        entry = replace(checked_entry(upload.entry), author=member.team.name)
        submission = Submission(entry=entry, received=received, metadata={"member": member.name})
        self.check_open(member, moment(received))
        if (name := upload.task or entry.task_hint) is None:
            raise InputError("Give a task, or begin the entry with `#!POPCORN leaderboard NAME`.")
        task = self.contest.task(name)
        self._check_choices(upload.choices)
        upload.choices.cases(task, self.capacity.on_gpu)
        if shutil.disk_usage(self.store.path).free < RESERVE_BYTES:
            raise StoreUnusable(self.store.path, "the disk is full")
        quotas = Quotas() if member.team.is_organiser else self.contest.quotas
        ticket = self._tickets.issue(member, submission, task.name, upload.choices, quotas)
        self.dispatcher.wake()
        return self._status(ticket)

    def status(self, member: Member, number: int) -> Status:
        ticket = self._tickets.numbered(number)
        if ticket.team != member.team.key and not member.team.is_organiser:
            raise Refusal(Reason.FORBIDDEN, f"Submission {number} is another team's.")
        if ticket.run is None:
            # A banned team's client would otherwise wait for as long as the ban lasts.
            _refuse_banned(member)
        return self._status(ticket)

    def statuses(self, member: Member, task: str | None, limit: int) -> list[Status]:
        """Lists the team's own submissions, the newest first."""
        name = self.statement(member, task).name if task else None
        return self._statuses(self._tickets.latest(member.team.key, name, limit))

    def queue(self, member: Member, judged: int) -> list[Status]:
        """Lists every team's unjudged submissions in their order, then the latest that are done."""
        _require_organiser(member)
        waiting = sorted(self._statuses(self._tickets.unjudged()), key=lambda status: status.place or 0)
        latest = self._tickets.latest(None, None, len(waiting) + judged)
        return waiting + self._statuses([ticket for ticket in latest if ticket.run][:judged])

    def final_runs(self, member: Member) -> list[Summary]:
        """Lists the team's own runs in the published final, including those that failed."""
        return [run for run in self.scoreboard.final_runs() if self.may_change(member, run)]

    def history(self, member: Member, task: str | None, author: str | None, limit: int) -> History:
        if not member.team.is_organiser:
            if author and name_key(author) not in (member.team.key, name_key(member.name)):
                raise Refusal(Reason.FORBIDDEN, "A history lists your own team's runs, and no other's.")
            author = member.team.name
        return History(self.store.listing(task, author, limit))

    def record(self, viewer: Member | None, id_prefix: str) -> StoredRun:
        """Once the contest is over, what stands on its boards is open to everyone."""
        is_over = self.scoreboard.phase().is_over
        if viewer is None and not is_over:
            raise Refusal(Reason.TOKEN, "Until the deadline a run is shown only to its team, by its token.")
        try:
            run = self.store.load(id_prefix)
        except NoSuchRun:
            raise Refusal(Reason.NOT_FOUND, f"No single run has an id like '{id_prefix[:20]}'.") from None
        record = StoredRun(run, self.store.withdrawal(run.id))
        is_open = is_over and not record.withdrawn and self.scoreboard.is_on_show(Summary.of(run))
        if not is_open and not (viewer and self.may_change(viewer, run)):
            raise Refusal(Reason.FORBIDDEN, "That run is another team's.")
        return record

    def may_change(self, member: Member, run: Run | Summary) -> bool:
        return member.team.is_organiser or name_key(run.author) in (member.team.key, name_key(member.name))

    def change(self, member: Member, id_prefix: str, change: Change, reason: str) -> StoredRun:
        if change == "reinstate":
            _require_organiser(member)
        if not self.may_change(member, run := self.record(member, id_prefix).run):
            raise Refusal(Reason.FORBIDDEN, "That run is another team's.")
        self.check_change(member, run, change)
        self.store.change(run, change, reason)
        return StoredRun(run, self.store.withdrawal(run.id))

    def check_change(self, member: Member, own: Run | Status, change: Change) -> None:
        self.check_open(member)
        is_held = self.scoreboard.phase() is Phase.FROZEN and self.contest.schedule.is_before_freeze(
            own.received
        )
        if change == "withdraw" and is_held and not member.team.is_organiser:
            raise Refusal(Reason.FORBIDDEN, "The boards are frozen, and withdrawing that could move them.")

    def _current_statements(self) -> dict[str, TaskStatement]:
        """Shows hidden cases only if these very ones were published, since the file may have changed."""
        shown = {(board.task, board.task_version) for board in self.scoreboard.public().boards}
        return self._statements | {s.name: s for s in self._final_statements if (s.name, s.version) in shown}

    def _sees_tasks(self, viewer: Member | None) -> bool:
        return bool(viewer and viewer.team.is_organiser) or self.scoreboard.phase() is not Phase.UPCOMING

    def _not_started(self) -> Refusal:
        start = in_words(self.contest.schedule.start)
        return Refusal(Reason.FORBIDDEN, f"{self.contest.name} has not started: it starts at {start}.")

    def _check_choices(self, choices: Choices) -> None:
        # A shape of an entrant's own could take all of the judge's memory and time.
        if self.contest.file and (choices.overrides or choices.variables):
            raise Refusal(Reason.FORBIDDEN, "A contest takes neither --set nor --env.")
        if len(choices.command or "") > COMMAND_CHARACTERS:
            raise InputError(f"The command is longer than {COMMAND_CHARACTERS:,} characters.")
        Options(**asdict(choices))

    def _statuses(self, tickets: list[Ticket]) -> list[Status]:
        return [self._status(ticket) for ticket in tickets]

    def _status(self, ticket: Ticket) -> Status:
        known = ticket._asdict() | {"team": ticket.team_name, "withdrawn": bool(ticket.withdrawn)}
        status = msgspec.convert(known | {"state": "done" if ticket.run else "queued"}, Status)
        if ticket.run:
            return status
        if progress := self.dispatcher.progress(ticket):
            return replace(status, state="judging", progress=progress)
        return replace(status, place=self.dispatcher.place(ticket))


def _refuse_banned(member: Member) -> None:
    if member.team.banned_for is not None:
        raise Refusal(Reason.FORBIDDEN, f"{member.team.name} is banned: {member.team.banned_for}")


def _require_organiser(member: Member) -> None:
    if not member.team.is_organiser:
        raise Refusal(Reason.FORBIDDEN, "That takes an organiser's token.")
