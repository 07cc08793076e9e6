"""The boards and standings of a store, for the terminal, the report and the server alike."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from kernelcup.model.submission import name_key
from kernelcup.results.contests import Phase, PublishedFinal, Rules, Schedule, Team, teams_by_name
from kernelcup.results.counting import COUNTS, EXCLUSION, Counting
from kernelcup.results.ranking import Results, Standings, improvements, quickest_first, results_of
from kernelcup.results.store import Store, Summary

Answer = TypeVar("Answer")

KEPT_ANSWERS = 256
_CHANGED_AUTHORS = """SELECT author_key FROM runs WHERE rowid > :runs UNION SELECT author_key FROM runs
    WHERE submission IN (SELECT submission FROM withdrawals WHERE rowid > :withdrawals
                         UNION SELECT submission FROM reinstatements WHERE rowid > :reinstatements)"""


class Revision(NamedTuple):
    """Whichever process writes to the store, a change that bears on the results changes one of these."""

    edits: int
    runs: int
    withdrawals: int
    reinstatements: int
    tickets: int


_LAST_ROWS = ", ".join(f"(SELECT coalesce(max(rowid), 0) FROM {table})" for table in Revision._fields[1:])


class Copies(Struct, frozen=True):
    """One source that several teams sent."""

    task: str
    runs: dict[str, str]
    """The id of each team's run, with the first sender first."""


class Scoreboard:
    """Keeps up with the store by reading again only the authors whose runs or teams have changed.

    The public view shows nothing that was received during the freeze, and the final once it is published.
    The live view shows all that has been judged on the public cases.
    """

    def __init__(
        self, store: Store, rules: Rules | None, task: str | None = None, with_teams: bool = True
    ) -> None:
        """With a `task`, it reads and shows no other. Without teams, every author counts as themselves."""
        self.store, self.rules, self.task, self._with_teams = store, rules, task, with_teams
        self._schedule = rules.schedule if rules else Schedule()
        self._lock = threading.RLock()
        self._revision: Revision | None = None
        self._teams: dict[str, Team] = {}
        self._invited, self._is_by_invitation = set[str](), False
        # Only the runs that were their author's best when they came can be on a board or hold a record.
        self._improvements: dict[str, list[Summary]] = {}
        self._results: dict[Phase | None, Results] = {}
        self._answers: dict[Hashable, Any] = {}

    @property
    def counting(self) -> Counting:
        with self._lock:
            self._catch_up()
            return self._counting

    def phase(self, at: datetime | None = None) -> Phase:
        return Phase.FINAL if self.counting.final else self._schedule.phase(at)

    def results(self, live: bool = False) -> Results:
        with self._lock:
            counting, phase = self.counting, self._schedule.phase()
            shown = Phase.FINAL if counting.final and not live else phase
            key = None if live and phase is Phase.FROZEN else shown
            if key not in self._results:
                runs = [run for own in self._improvements.values() for run in own]
                if key is Phase.FROZEN:
                    runs = [run for run in runs if self._schedule.is_before_freeze(run.received)]
                if key is Phase.FINAL:
                    runs = self.final_runs()
                self._results[key] = results_of(self.store, self.rules, shown, self.under_team_names(runs))
            return self._results[key]

    def standings(self, live: bool = False) -> Standings:
        return replace(self.results(live).standings, notices=self.notices(live))

    def notices(self, live: bool = False) -> list[str]:
        """Says what a reader must know before trusting the results."""
        phase = self.results(live).phase
        return self.kept(("notices", phase, live), lambda: self._notices(phase, live))

    def kept(self, question: Hashable, answer: Callable[[], Answer]) -> Answer:
        """Computes an answer once, and keeps it until the store changes."""
        with self._lock:
            self._catch_up()
            # If the store changes while the answer is computed, these are dropped, and it goes with them.
            answers = self._answers
            if question not in answers:
                if len(answers) >= KEPT_ANSWERS:
                    answers.clear()
                answers[question] = answer()
            kept: Answer = answers[question]
            return kept

    def final_runs(self) -> list[Summary]:
        """Lists the runs of the published final that still count, including those that failed."""
        counting = self.counting
        runs = [run for run in counting.final.runs if self._shows(run.task)] if counting.final else []
        excluded = counting.exclusions(run.id for run in runs)
        return [run for run in runs if run.id not in excluded]

    def finalists(self) -> dict[str, Summary]:
        """Gives each team's entry for each task, the chosen one or else the best, by its submission."""
        return self.kept("finalists", self._finalists)

    def copies(self, given: Iterable[str]) -> list[Copies]:
        """`given` are the digests of starters and baselines, which are no copies since everyone has them."""
        shared = "SELECT digest FROM runs GROUP BY digest HAVING count(*) > 1 AND digest NOT IN :given"
        where = f"""digest IN ({shared}) AND +ranked
            AND id NOT IN (SELECT run FROM final_runs) AND coalesce({EXCLUSION}, 'banned') = 'banned'"""
        runs = self.counting.summaries(f"{where} ORDER BY received_s", given=list(given))
        senders: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for run in self.under_team_names(runs):
            senders[run.task, run.digest].setdefault(run.author, run.id)
        return [Copies(task, runs) for (task, _), runs in senders.items() if len(runs) > 1]

    def team_name(self, author: str) -> str:
        """An author who is in no team is a team of one, under the spelling of their earliest ranked run."""
        if team := self._teams.get(key := name_key(author)):
            return team.name
        own = self._improvements.get(key)
        return (own[0].author if own else author).strip()

    def under_team_names(self, runs: Iterable[Summary]) -> list[Summary]:
        team = functools.cache(self.team_name)
        return [
            run if (name := team(run.author)) == run.author else run._replace(author=name) for run in runs
        ]

    def _shows(self, task: str) -> bool:
        return self.task is None or task.casefold() == self.task.casefold()

    def _finalists(self) -> dict[str, Summary]:
        chosen = {submission: number for number, submission in enumerate(self.store.chosen(), 1)}
        runs = [run for run in self.counting.of_submissions(chosen) if self._shows(run.task)]
        runs += (run for own in self._improvements.values() for run in own)
        # Scores of another device or timer cannot be compared with those that give the points.
        scoring = {board.key for board in self.results(live=True).scoring.values()}
        runs = quickest_first(self.under_team_names(runs))[::-1]
        runs.sort(key=lambda run: (chosen.get(run.submission, 0), run.board in scoring))
        return {run.submission: run for run in {(run.task, run.author): run for run in runs}.values()}

    def _notices(self, phase: Phase, live: bool) -> list[str]:
        if final := self.counting.final:
            if live:
                return ["These results are on the public cases. They are not the final's."]
            return self._notices_on(final)
        if phase is Phase.FROZEN and live:
            return ["These results are live. The public boards are frozen, and do not show them."]
        end = {Phase.FROZEN: self._schedule.freeze, Phase.ENDED: self._schedule.deadline}.get(phase)
        query = """SELECT count(*) FROM tickets INDEXED BY unjudged JOIN teams ON team = key
            WHERE run IS NULL AND mode = 'leaderboard' AND banned_for IS NULL AND NOT is_organiser
            AND received < :end AND submission NOT IN (SELECT submission FROM withdrawn)"""
        if end and (count := self.store.query(query, end=end)[0][0]):
            entries = "1 entry" if count == 1 else f"{count:,} entries"
            event = "freeze" if phase is Phase.FROZEN else "deadline"
            return [f"The boards may still change: the queue holds {entries} from before the {event}."]
        return []

    def _notices_on(self, final: PublishedFinal) -> list[str]:
        """Compares a final with the one that would be judged now."""
        assert self.rules
        versions = self.rules.final_versions
        judged = {(run.task, run.task_version, run.submission) for run in final.runs if self._shows(run.task)}
        due = {(run.task, versions[run.task], run.submission) for run in self.finalists().values()}
        overtaken = {task for task, _, _ in judged ^ due} | {
            run.task
            for run in self.store.runs_of(submission for _, _, submission in judged)
            if run.created > final.published and run.task_version != self.rules.versions.get(run.task)
        }
        failed = {run.task for run in self.final_runs()} - self.results().scoring.keys()
        notices = [f"No entry passed the final of {task}." for task in sorted(failed)]
        if overtaken:
            notices.insert(
                0,
                f"This final is out of date for {', '.join(sorted(overtaken))}: the task, or the entries "
                "that count, have changed since it was published. The organiser must publish it again.",
            )
        return notices

    def _catch_up(self) -> None:
        store, known = self.store, self._revision
        if (latest := Revision(*store.query(f"SELECT count, {_LAST_ROWS} FROM edits")[0])) == known:
            return
        # If a query fails on the way, the next call must read everything again.
        self._revision = None
        authors = known and {key for (key,) in store.query(_CHANGED_AUTHORS, **known._asdict())}
        if not known or latest.edits != known.edits:
            self._counting = Counting(self.store, self.rules, self._with_teams)
            teams = teams_by_name(self.store) if self._with_teams else {}
            invited = {
                key for (key,) in store.query("SELECT key FROM members UNION SELECT team FROM members")
            }
            is_by_invitation = any(not team.is_organiser for key, team in teams.items() if key in invited)
            if authors is None or is_by_invitation != self._is_by_invitation:
                authors = None
            else:
                authors |= {key for key, _ in teams.items() ^ self._teams.items()} | invited ^ self._invited
            self._teams, self._invited, self._is_by_invitation = teams, invited, is_by_invitation
            self._results.clear()
        if self._read(authors) or self._counting.final:
            self._results.clear()
        self._answers, self._revision = {}, latest

    def _read(self, authors: set[str] | None) -> bool:
        """Reads these authors' runs again, or everyone's, and tells whether a board may have changed."""
        # Most runs count, so it is far quicker to find the improvements first and ask about those alone.
        candidates = self._improving(authors, "TRUE")
        query = f"SELECT author_key FROM runs WHERE id IN :ids AND NOT (+{COUNTS})"
        doubtful = {key for (key,) in self._counting.query(query, ids=candidates)}
        runs = [run for run in self.store.summaries(candidates) if name_key(run.author) not in doubtful]
        runs += self.store.summaries(self._improving(doubtful, COUNTS))
        found = {key: list[Summary]() for key in (self._improvements if authors is None else authors)}
        for run in sorted(runs, key=lambda run: (run.received, run.id)):
            found.setdefault(name_key(run.author), []).append(run)
        has_changed = any(runs != self._improvements.get(key, []) for key, runs in found.items())
        self._improvements |= found
        return has_changed

    def _improving(self, authors: set[str] | None, condition: str) -> list[str]:
        """Finds, among the ranked runs that meet a condition, those that once were their author's best."""
        which = "TRUE" if authors is None else "author_key IN :authors"
        rows = self._counting.query(
            f"""SELECT json_array(author_key, task, task_version, device, timing_method), received_s, id
                FROM runs INDEXED BY ranked_by_author WHERE ranked AND {which} AND {condition}
                AND (:task IS NULL OR task = :task COLLATE NOCASE)
                ORDER BY author_key, score_us, received_s""",
            authors=authors,
            task=self.task,
        )
        return list(improvements(rows))
