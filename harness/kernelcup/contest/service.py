"""What each visitor may do and see. Every route of a server comes through here."""

import shutil
from collections.abc import Sequence
from datetime import datetime, timezone

import msgspec
from msgspec.structs import asdict, replace

from kernelcup.api import Judge
from kernelcup.contest.messages import Boards, History, Overview, Status, Upload
from kernelcup.contest.roster import Member, Roster
from kernelcup.contest.rules import Contest, Reason, Refusal, in_words
from kernelcup.contest.tickets import Dispatcher, ReachedLimit, Ticket, Tickets
from kernelcup.formats.entries import entry_from_files
from kernelcup.formats.statements import TaskStatement, statement_of
from kernelcup.formats.uploads import checked_entry
from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.model.options import Choices, Limits, Options
from kernelcup.model.run import Run, Verdict
from kernelcup.model.submission import NESTED_LEVELS, Submission, is_too_deep, moment, name_key
from kernelcup.model.task import Task
from kernelcup.results.contests import Phase, Schedule, record_rules, stored_rules, teams_by_name
from kernelcup.results.counting import Change, Exclusion, StoredRun
from kernelcup.results.database import StoreUnusable
from kernelcup.results.paging import page_of, read_cursor
from kernelcup.results.scoreboard import Scoreboard
from kernelcup.results.store import NoSuchRun, Store, Summary

# This much of the disk is kept free for the runs of the submissions that are already queued.
RESERVE_BYTES = 64 << 20
COMMAND_CHARACTERS = 2000
METADATA_BYTES = 16 << 10
# The boards of one answer share this many rows. Teams' bests are in memory, and all runs must be read.
BEST_ROWS, EVERY_RUN_ROWS, FEWEST_ROWS = 5000, 100, 10


class Service:
    def __init__(self, contest: Contest, store: Store, judge: Judge, limits: Limits) -> None:
        _hand_store_to(contest, store)
        self.contest, self.store, self.capacity = contest, store, judge.capacity
        self.roster, self.scoreboard = Roster(store), Scoreboard(store, contest.rules)
        self.dispatcher = Dispatcher(contest, store, judge, limits)
        self._tickets = Tickets(store)
        self._statements = {name: statement_of(task) for name, task in contest.tasks.items()}
        self._final_statements = [statement_of(task) for task in contest.final_tasks.values()]

    def check_disk(self) -> None:
        if shutil.disk_usage(self.store.path).free < RESERVE_BYTES:
            raise StoreUnusable(self.store.path, "the disk is full")
        self.store.check_writable()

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

    def boards(self, task: str | None, every_run: bool, after: str | None) -> Boards:
        """Gives the first rows of each public board, or with `after` the next rows of one."""
        results, cursor = self.scoreboard.results(), read_cursor(after) if after else None
        boards = [
            b for b in results.boards if task in (None, b.task) and (not cursor or cursor.board == b.key)
        ]
        size = max((EVERY_RUN_ROWS if every_run else BEST_ROWS) // max(len(boards), 1), FEWEST_ROWS)
        pages = [page_of(self.scoreboard, board, every_run, size=size, after=cursor) for board in boards]
        cursors = [str(cursor) for _, cursor in pages if cursor]
        return Boards([board for board, _ in pages], results.phase, self.scoreboard.notices(), cursors)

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

    def reached_limit(self, member: Member, is_ranked: bool) -> ReachedLimit | None:
        return self._tickets.reached_limit(
            self.contest.quotas, member.team, datetime.now(timezone.utc), is_ranked
        )

    def submit(
        self, member: Member, upload: Upload, received: str, submission_id: str, left_out: Sequence[str] = ()
    ) -> Status:
        """Once this returns, the submission will be judged. One whose id is known is not queued again."""
        self.check_open(member, moment(received))
        if is_too_deep(upload.metadata) or is_too_deep(upload.choices.overrides):
            raise InputError(f"`metadata` and `overrides` may be nested at most {NESTED_LEVELS} levels deep.")
        if len(msgspec.json.encode(upload.metadata)) > METADATA_BYTES:
            raise InputError(f"`metadata` is over the limit of {METADATA_BYTES >> 10} KiB.")
        entry = replace(checked_entry(_with_main_file(upload.entry)), author=member.team.name)
        metadata = {key: value for key, value in upload.metadata.items() if key != "left_out"}
        metadata |= {"member": member.name} | ({"left_out": left_out} if left_out else {})
        submission = Submission(entry=entry, id=submission_id, received=received, metadata=metadata)
        task = self._task_for(upload.task or entry.task_hint)
        self._check_choices(upload.choices)
        upload.choices.cases(task, self.capacity.on_gpu)
        self.check_disk()
        ticket = self._tickets.issue(member, submission, task.name, upload.choices, self.contest.quotas)
        self.dispatcher.wake()
        return self._statuses([ticket])[0]

    def status(self, member: Member, number: int) -> Status:
        ticket = self._tickets.numbered(number)
        if ticket.team != member.team.key and not member.team.is_organiser:
            raise Refusal(Reason.FORBIDDEN, f"Submission {number} is another team's.")
        if ticket.run is None:
            # A banned team's client would otherwise wait for as long as the ban lasts.
            _refuse_banned(member)
        return self._statuses([ticket])[0]

    def statuses(
        self, member: Member, task: str | None, limit: int, before: int | None = None, words: str = ""
    ) -> list[Status]:
        """Lists the team's own submissions, the newest first."""
        name = self.statement(member, task).name if task else None
        return self._statuses(self._tickets.latest(member.team.key, name, limit, before, words))

    def queue(self, member: Member) -> list[Status]:
        """Lists every team's unjudged submissions in their order."""
        require_organiser(member)
        return sorted(self._statuses(self._tickets.unjudged()), key=lambda status: status.place or 0)

    def all_statuses(
        self, member: Member, limit: int, before: int | None = None, words: str = ""
    ) -> list[Status]:
        """Lists every team's submissions, the newest first."""
        require_organiser(member)
        return self._statuses(self._tickets.latest(None, None, limit, before, words))

    def latest_judgements(self, submission_ids: list[str]) -> dict[str, Summary]:
        """Gives the run that speaks for each submission: its last judgement, by the present version."""

        def weight(run: Summary) -> tuple[bool, bool]:
            task = self.contest.tasks.get(run.task)
            return task is not None and task.version == run.task_version, Verdict(run.verdict).is_judgement

        return {run.submission: run for run in sorted(self.store.runs_of(submission_ids), key=weight)}

    def void_choices(self, member: Member) -> list[tuple[Summary, Exclusion | None]]:
        """Gives the team's chosen entries that cannot go to the final. One with no exclusion has failed."""
        void = [id_ for id_ in self.store.chosen() if id_ not in self.scoreboard.finalists()]
        runs = [run for run in self.latest_judgements(void).values() if self.is_own(member, run)]
        exclusions = ((run, self.scoreboard.counting.exclusion(run.id)) for run in runs)
        return [(run, why) for run, why in exclusions if why not in (Exclusion.EARLY, Exclusion.OTHER_TASK)]

    def history(
        self, member: Member, task: str | None, author: str | None, limit: int, offset: int
    ) -> History:
        if not member.team.is_organiser:
            if author and teams_by_name(self.store).get(name_key(author)) != member.team:
                raise Refusal(Reason.FORBIDDEN, "A history lists your own team's runs, and no other's.")
            author = member.team.name
        return History(self.scoreboard.counting.listing(task, author, limit, offset))

    def shows_sources(self) -> bool:
        return self.contest.public_sources and self.scoreboard.phase().is_over

    def record(self, viewer: Member | None, id_prefix: str) -> StoredRun:
        """Once the contest is over, the ranked runs that count are open to everyone."""
        sign_in = Refusal(Reason.TOKEN, "That run is shown only to its team, by its token.")
        if viewer is None and not self.shows_sources():
            raise sign_in
        try:
            stored = self.scoreboard.counting.record(id_prefix)
        except NoSuchRun:
            raise Refusal(Reason.NOT_FOUND, f"No single run has an id like '{id_prefix[:20]}'.") from None
        is_open = self.shows_sources() and stored.run.ranked and not stored.excluded
        if not is_open and not (viewer and (viewer.team.is_organiser or self.is_own(viewer, stored.run))):
            raise Refusal(Reason.FORBIDDEN, "That run is another team's.") if viewer else sign_in
        return stored

    def is_own(self, member: Member, run: Run | Summary) -> bool:
        return self.scoreboard.team_name(run.author) == member.team.name

    def change(self, member: Member, id_prefix: str, change: Change, reason: str) -> StoredRun:
        if change == "reinstate":
            require_organiser(member)
        run = self.record(member, id_prefix).run
        if not (member.team.is_organiser or self.is_own(member, run)):
            raise Refusal(Reason.FORBIDDEN, "That run is another team's.")
        self.check_change(member, run, change)
        self.scoreboard.counting.change(run, change, reason)
        return self.record(member, run.id)

    def check_change(self, member: Member, own: Run | Status, change: Change) -> None:
        self.check_open(member)
        is_frozen = self.scoreboard.phase() is Phase.FROZEN and not member.team.is_organiser
        if change == "withdraw" and is_frozen and self.contest.schedule.is_before_freeze(own.received):
            raise Refusal(Reason.FORBIDDEN, "The boards are frozen, and withdrawing that could move them.")

    def _task_for(self, name: str | None) -> Task:
        if name is None and len(self.contest.tasks) != 1:
            raise InputError("Give a task, or begin the entry with `#!POPCORN leaderboard NAME`.")
        return self.contest.task(name or next(iter(self.contest.tasks)))

    def _current_statements(self) -> dict[str, TaskStatement]:
        """Shows hidden cases only if these very ones were published, since the file may have changed."""
        final = self.scoreboard.counting.final
        shown = {(run.task, run.task_version) for run in final.runs} if final else set()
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
        runs = self.latest_judgements([ticket.submission for ticket in tickets if ticket.run])
        excluded = self.scoreboard.counting.exclusions(run.id for run in runs.values())
        finalists = self.scoreboard.finalists() if runs and self.contest.file else {}
        chosen = self.scoreboard.kept("chosen", lambda: set(self.store.chosen()))
        statuses = []
        for ticket in tickets:
            state: dict[str, object] = {"team": ticket.team_name, "withdrawn": bool(ticket.withdrawn)}
            if run := runs.get(ticket.submission):
                state |= {"state": "done", "run": run.id, "verdict": run.verdict, "score_us": run.score_us}
                state |= {"device": run.device, "excluded": excluded.get(run.id)}
                state |= {"chosen": run.submission in chosen, "for_final": run.submission in finalists}
            elif progress := self.dispatcher.progress(ticket):
                state |= {"state": "judging", "progress": progress}
            else:
                state |= {"state": "queued", "place": self.dispatcher.place(ticket)}
            statuses.append(msgspec.convert(ticket._asdict() | state, Status))
        return statuses


def require_organiser(member: Member) -> None:
    if not member.team.is_organiser:
        raise Refusal(Reason.FORBIDDEN, "That takes an organiser's token.")


def _refuse_banned(member: Member) -> None:
    if member.team.banned_for is not None:
        raise Refusal(Reason.FORBIDDEN, f"{member.team.name} is banned: {member.team.banned_for}")


def _hand_store_to(contest: Contest, store: Store) -> None:
    if not contest.file and (known := stored_rules(store)):
        is_under_way = known.schedule != Schedule() and not Scoreboard(store, known).phase().is_over
        if is_under_way or not known.public_sources:
            raise InputError(
                f"{store.path} belongs to {known.name}. Without its file, what that contest hides would be "
                "shown: give the file, or another --store."
            )
    record_rules(store, contest.rules if contest.file else None, contest.file)


def _with_main_file(entry: Entry) -> Entry:
    if entry.main or entry.binding != "python":
        return entry
    read = entry_from_files(entry.files, entry.name, entry.name[:200])
    return replace(entry, main=read.main, binding=read.binding, task_hint=entry.task_hint or read.task_hint)
