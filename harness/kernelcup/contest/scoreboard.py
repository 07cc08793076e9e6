"""A contest's results, kept up with the store by reading only what is new."""

import threading
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
from msgspec import Struct

from kernelcup.contest.roster import Roster, Team
from kernelcup.contest.rules import Contest, Phase
from kernelcup.contest.standings import Results, is_faster, results_of
from kernelcup.model.submission import name_key
from kernelcup.results.store import Store, Summary


class Revision(NamedTuple):
    """Whichever process writes, a change that bears on the results changes this."""

    runs: int
    withdrawals: int
    members: int
    bans: str | None
    final: int | None


class Sent(NamedTuple):
    received: str
    run: str


class Copies(Struct, frozen=True):
    """One source that several teams sent."""

    task: str
    runs: dict[str, str]
    """By team, the first sender first."""


class Scoreboard:
    def __init__(self, contest: Contest, store: Store) -> None:
        self._contest, self._store = contest, store
        self._lock = threading.Lock()
        self._revision = Revision(0, -1, -1, None, None)
        self._teams: dict[str, Team] = {}
        # For each board and author, the runs that were their best when they came. No other can matter.
        self._improvements: dict[tuple[object, str], list[Summary]] = {}
        # The same for each board, over the teams that compete. It is made again when it is None.
        self._records: dict[object, list[Summary]] | None = None
        self._senders: dict[tuple[str, str], dict[str, Sent]] = {}
        self._withdrawn: set[str] = set()
        self._results: dict[tuple[Phase, bool], Results] = {}

    def phase(self, at: datetime | None = None) -> Phase:
        query = "SELECT 1 FROM finals WHERE contest = :name"
        if self._store.database.query(query, name=self._contest.name):
            return Phase.FINAL
        return self._contest.schedule.phase(at or datetime.now(UTC))

    def public(self) -> Results:
        """As everyone sees them: still from the freeze to the deadline, and the final's once it is out."""
        return self._current(is_public=True)

    def live(self) -> Results:
        """On the public cases, with all that has been judged."""
        return self._current(is_public=False)

    def every_run(self, task: str | None, is_public: bool) -> list[Summary]:
        """All that the boards choose from, under their teams' names."""
        phase = self._current(is_public).standings.phase
        runs = filter(self.counts, self._store.ranked(task))
        return [run for run in self._shown(runs, phase, is_public) if run.ranked and task in (None, run.task)]

    def final_runs(self) -> list[Summary]:
        """Of the final that was published last, if any."""
        query = "SELECT runs FROM finals WHERE contest = :name ORDER BY number DESC LIMIT 1"
        rows = self._store.database.query(query, name=self._contest.name)
        return self._store.summaries(msgspec.json.decode(rows[0][0])) if rows else []

    def copies(self) -> list[Copies]:
        """Less the starters and baselines, which everyone was given."""
        self.live()
        with self._lock:
            shared = [(source, dict(runs)) for source, runs in self._senders.items() if len(runs) > 1]
        found = []
        for (name, digest), senders in shared:
            task, runs = self._contest.tasks[name], dict[str, str]()
            for author in sorted(senders, key=senders.__getitem__):
                if not (team := self._team(author)).is_organiser:
                    runs.setdefault(team.name, senders[author].run)
            given = {entry.digest for entry in (task.baseline, task.starter) if entry}
            if len(runs) > 1 and digest not in given:
                found.append(Copies(name, runs))
        return found

    def outdated_tasks(self) -> list[str]:
        """Those for which a team was ranked before the task changed, and has not been since."""
        entrants = {(board.task, row.author) for board in self.live().boards for row in board.rows}
        earlier = (run for run in self._store.personal_bests() if self._contest.schedule.counts(run.received))
        left_out = {(run.task, run.author) for run in self._shown(earlier, Phase.RUNNING, False)} - entrants
        return [task for task in self._contest.tasks if any(task == name for name, _ in left_out)]

    def is_on_show(self, run: Summary) -> bool:
        """Whether it is a competing team's ranked run, in the contest or in its published final."""
        is_final = any(row.id == run.id for board in self.public().boards for row in board.rows)
        team = Roster(self._store).teams().get(name_key(run.author))
        return is_final or (run.ranked and self.counts(run) and (team is None or team.competes))

    def counts(self, run: Summary) -> bool:
        task = self._contest.tasks.get(run.task)
        is_current = task is not None and task.version == run.task_version
        return is_current and self._contest.schedule.counts(run.received)

    def _current(self, is_public: bool) -> Results:
        with self._lock:
            self._catch_up()
            is_final = is_public and self._revision.final
            phase = Phase.FINAL if is_final else self._contest.schedule.phase(datetime.now(UTC))
            if (phase, is_public) not in self._results:
                shown = self._shown(self._notable(phase is Phase.FROZEN and is_public), phase, is_public)
                self._results[phase, is_public] = results_of(self._contest, phase, shown)
            return self._results[phase, is_public]

    def _notable(self, is_frozen: bool) -> Iterator[Summary]:
        """Each author's best, and those that held a record."""
        is_before_freeze = self._contest.schedule.is_before_freeze
        if self._records is None:
            self._records = {}
            for runs in self._improvements.values():
                self._note_records(runs)
        for runs in self._improvements.values():
            yield from (
                [run for run in runs if is_before_freeze(run.received)][-1:] if is_frozen else runs[-1:]
            )
        for runs in self._records.values():
            yield from runs

    def _note_records(self, runs: Iterable[Summary]) -> None:
        for run in runs:
            if self._records is not None and self._team(run.author).competes:
                _improves(self._records.setdefault(run.board, []), run)

    def _shown(self, runs: Iterable[Summary], phase: Phase, is_public: bool) -> Iterator[Summary]:
        if phase is Phase.FINAL:
            runs = (run for run in self.final_runs() if run.submission not in self._withdrawn)
        elif phase is Phase.FROZEN and is_public:
            runs = (run for run in runs if self._contest.schedule.is_before_freeze(run.received))
        for run in runs:
            if (team := self._team(run.author)).competes:
                yield run if run.author == team.name else run._replace(author=team.name)

    def _team(self, author: str) -> Team:
        """An author who was never invited, as in a local store, is a team of one."""
        key = name_key(author)
        return self._teams.get(key) or self._teams.setdefault(key, Team(key, author.strip(), False, None))

    def _catch_up(self) -> None:
        (row,) = self._store.database.query(
            """SELECT (SELECT coalesce(max(rowid), 0) FROM runs),
                      (SELECT count(*) FROM withdrawals) + (SELECT count(*) FROM reinstatements),
                      (SELECT count(*) FROM members),
                      (SELECT json_group_array(key) FROM teams WHERE banned_for IS NOT NULL),
                      (SELECT max(number) FROM finals WHERE contest = :name)""",
            name=self._contest.name,
        )
        known, latest = self._revision, Revision(*row)
        if latest == known:
            return
        if latest._replace(runs=known.runs) != known:
            self._teams, self._records = Roster(self._store).teams(), None
            self._results.clear()
        self._add(self._store.ranked(after=known.runs))
        if latest.withdrawals != known.withdrawals:
            self._follow_withdrawals()
        self._revision = latest

    def _add(self, runs: Iterable[Summary]) -> None:
        for run in filter(self.counts, runs):
            senders, sent = self._senders.setdefault((run.task, run.digest), {}), Sent(run.received, run.id)
            senders[run.author] = min(senders.get(run.author, sent), sent)
            if _improves(self._improvements.setdefault((run.board, run.author), []), run):
                self._note_records([run])
                self._results.clear()

    def _follow_withdrawals(self) -> None:
        """A run that a withdrawn one had beaten may count now, so its author's are read again."""
        withdrawn = self._store.withdrawn()
        for author in {run.author for run in self._store.judgings(withdrawn ^ self._withdrawn)}:
            runs = [run for run in self._store.history(author=author) if run.ranked]
            for run in runs:
                self._improvements.pop((run.board, run.author), None)
                self._senders.get((run.task, run.digest), {}).pop(run.author, None)
            self._add(run for run in runs if run.submission not in withdrawn)
        self._withdrawn = withdrawn


def _improves(improvements: list[Summary], run: Summary) -> bool:
    """Adds the run if nothing earlier was as fast. Runs are not judged in the order of their receipt."""
    if any(other.received <= run.received and not is_faster(run, other) for other in improvements):
        return False
    earlier = [other for other in improvements if other.received < run.received]
    improvements[:] = [*earlier, run, *(other for other in improvements if is_faster(other, run))]
    return True
