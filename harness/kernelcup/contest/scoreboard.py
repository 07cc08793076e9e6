"""A contest's results, kept up with the store by reading again only the authors whose runs have changed."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

import msgspec
from msgspec import Struct

from kernelcup.contest.roster import Roster, Team
from kernelcup.contest.rules import Contest, Phase
from kernelcup.contest.standings import Results, results_of
from kernelcup.model.submission import name_key
from kernelcup.results.ranking import improvements
from kernelcup.results.store import Store, Summary

# Whichever process writes, a change that bears on the results changes this row.
_REVISION = """SELECT (SELECT coalesce(max(rowid), 0) FROM runs), (SELECT count(*) FROM withdrawals),
    (SELECT count(*) FROM reinstatements), (SELECT count(*) FROM members), (SELECT count(*) FROM finals),
    (SELECT json_group_array(key) FROM teams WHERE banned_for IS NOT NULL)"""
_CHANGED_AUTHORS = """SELECT author_key FROM runs WHERE rowid > :runs UNION SELECT author_key FROM runs
    WHERE submission IN (SELECT submission FROM withdrawals WHERE rowid > :withdrawals
                         UNION SELECT submission FROM reinstatements WHERE rowid > :reinstatements)"""


class Copies(Struct, frozen=True):
    """One source that several teams sent."""

    task: str
    runs: dict[str, str]
    """The id of each team's run, with the first sender first."""


class Scoreboard:
    def __init__(self, contest: Contest, store: Store) -> None:
        self._contest, self._store = contest, store
        self._lock = threading.Lock()
        self._revision = (0, 0, 0)
        self._teams: dict[str, Team] = {}
        # Only the runs that were their author's best when they came can be on a board or hold a record.
        self._improvements: dict[str, list[Summary]] = {}
        self._results: dict[tuple[Phase, bool], Results] = {}

    def phase(self, at: datetime | None = None) -> Phase:
        query = "SELECT 1 FROM finals WHERE contest = :name"
        if self._store.database.query(query, name=self._contest.name):
            return Phase.FINAL
        return self._contest.schedule.phase(at or datetime.now(UTC))

    def public(self) -> Results:
        """Gives what everyone sees: nothing new during the freeze, and the final once it is published."""
        return self._current(is_public=True)

    def live(self) -> Results:
        """Gives the results on the public cases, with all that has been judged."""
        return self._current(is_public=False)

    def every_run(self, task: str | None, is_public: bool) -> list[Summary]:
        """Lists all the runs that the boards choose from, under their teams' names."""
        phase = self._current(is_public).standings.phase
        runs = filter(self.counts, self._store.ranked(task))
        return [run for run in self._shown(runs, phase, is_public) if run.ranked and task in (None, run.task)]

    def final_runs(self) -> list[Summary]:
        """Lists the runs of the final that was published last, if any."""
        query = "SELECT runs FROM finals WHERE contest = :name ORDER BY number DESC LIMIT 1"
        rows = self._store.database.query(query, name=self._contest.name)
        return self._store.summaries(msgspec.json.decode(rows[0][0])) if rows else []

    def copies(self) -> list[Copies]:
        """Starters and baselines are no copies, since everyone was given them."""
        self.live()
        tasks = self._contest.tasks.values()
        given = {entry.digest for task in tasks for entry in (task.baseline, task.starter) if entry}
        senders: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for run in sorted(filter(self.counts, self._store.ranked()), key=lambda run: run.received):
            if run.digest not in given and not (team := self._team(run.author)).is_organiser:
                senders[run.task, run.digest].setdefault(team.name, run.id)
        return [Copies(task, runs) for (task, _), runs in senders.items() if len(runs) > 1]

    def outdated_tasks(self) -> list[str]:
        """Names the tasks for which a team was ranked before the task changed, and has not been since."""
        entrants = {(board.task, row.author) for board in self.live().boards for row in board.rows}
        earlier = (run for run in self._store.personal_bests() if self._contest.schedule.counts(run.received))
        left_out = {(run.task, run.author) for run in self._shown(earlier, Phase.RUNNING, False)} - entrants
        return [task for task in self._contest.tasks if any(task == name for name, _ in left_out)]

    def is_on_show(self, run: Summary) -> bool:
        """Tells whether it is a competing team's ranked run, in the contest or in its published final."""
        is_final = any(row.id == run.id for board in self.public().boards for row in board.rows)
        return is_final or (run.ranked and self.counts(run) and self._team(run.author).competes)

    def counts(self, run: Summary) -> bool:
        task = self._contest.tasks.get(run.task)
        is_current = task is not None and task.version == run.task_version
        return is_current and self._contest.schedule.counts(run.received)

    def _current(self, is_public: bool) -> Results:
        with self._lock:
            self._catch_up()
            phase = self.phase() if is_public else self._contest.schedule.phase(datetime.now(UTC))
            if (phase, is_public) not in self._results:
                runs = (run for own in self._improvements.values() for run in own)
                shown = list(self._shown(runs, phase, is_public))
                self._results[phase, is_public] = results_of(self._contest, self._store, phase, shown)
            return self._results[phase, is_public]

    def _shown(self, runs: Iterable[Summary], phase: Phase, is_public: bool) -> Iterator[Summary]:
        if phase is Phase.FINAL:
            runs = (run for run in self.final_runs() if not self._store.withdrawal(run.id))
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
        if (revision := self._store.database.query(_REVISION)[0]) == self._revision:
            return
        known = dict(zip(("runs", "withdrawals", "reinstatements"), self._revision, strict=False))
        changed = {
            author: list[Summary]() for (author,) in self._store.database.query(_CHANGED_AUTHORS, **known)
        }
        for run in filter(self.counts, self._store.ranked(authors=changed)):
            changed[name_key(run.author)].append(run)
        self._improvements |= {author: improvements(runs) for author, runs in changed.items()}
        self._teams, self._results, self._revision = Roster(self._store).teams(), {}, revision
