"""Which runs count? Every board, standing, page, export and final gets its answer from `EXCLUSION`."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct
from typing_extensions import Self

from kernelcup.model.errors import InputError
from kernelcup.model.python import StrEnum
from kernelcup.model.run import Run, Verdict, Withdrawal
from kernelcup.model.submission import name_key
from kernelcup.results.contests import Rules, Schedule, published_final
from kernelcup.results.store import REJUDGEABLE, Store, Summary

Change = Literal["choose", "unchoose", "withdraw", "reinstate"]


class Exclusion(StrEnum):
    """Why a run does not count. The words are part of the JSON."""

    reason: str

    def __new__(cls, word: str, reason: str) -> Self:
        exclusion = str.__new__(cls, word)
        exclusion._value_, exclusion.reason = word, reason
        return exclusion

    WITHDRAWN = "withdrawn", "it was withdrawn"
    BANNED = "banned", "its team is banned"
    ORGANISER = "organiser", "it is an organiser's"
    UNINVITED = "uninvited", "only invited teams count, and its author is in none"
    OTHER_TASK = "other_task", "its task is not part of the contest"
    EARLY = "early", "it was received before the start"
    LATE = "late", "it was received after the deadline"
    EARLIER_FINAL = "earlier_final", "it belongs to an earlier final"
    OUTDATED = "outdated", "it was judged by another version of its task"
    REJUDGED = "rejudged", "its entry has been judged again"

    @property
    def is_lasting(self) -> bool:
        """Tells whether it holds for the whole submission, so that no new judgement would count either."""
        return self not in (Exclusion.EARLIER_FINAL, Exclusion.OUTDATED, Exclusion.REJUDGED)


class StoredRun(Struct, frozen=True):
    run: Run
    withdrawn: Withdrawal | None
    excluded: Exclusion | None = None
    """Why the run does not count."""


_JUDGEMENTS = ", ".join(f"'{verdict}'" for verdict in Verdict if verdict.is_judgement)
_IS_JUDGEMENT = f"mode = 'leaderboard' AND NOT altered AND verdict IN ({_JUDGEMENTS})"
_IS_PRESENT = "task || ' ' || task_version IN (SELECT key || ' ' || value FROM json_each(:versions))"

# The first reason that holds for a row of `runs`, or NULL if the run counts. A later judgement replaces a run
# on the same version and device. One that is ranked by another timer leaves the run on its own board.
EXCLUSION = f"""CASE
    WHEN submission IN (SELECT submission FROM withdrawn) THEN 'withdrawn'
    WHEN :with_teams AND author_key IN (SELECT name_key FROM names WHERE banned_for NOTNULL) THEN 'banned'
    WHEN :with_teams AND author_key IN (SELECT name_key FROM names WHERE is_organiser) THEN 'organiser'
    WHEN :with_teams AND EXISTS (SELECT 1 FROM members JOIN teams ON team = teams.key WHERE NOT is_organiser)
        AND author_key NOT IN (SELECT key FROM members) AND author_key NOT IN (SELECT team FROM members)
        THEN 'uninvited'
    WHEN :has_rules AND task NOT IN (SELECT key FROM json_each(:versions)) THEN 'other_task'
    WHEN received_s < :start_s THEN 'early'
    WHEN received_s > :deadline_s THEN 'late'
    WHEN :has_rules AND id IN (SELECT run FROM final_runs)
        THEN iif(id IN (SELECT run FROM final_runs WHERE final = :final), NULL, 'earlier_final')
    WHEN :has_rules AND NOT {_IS_PRESENT} THEN 'outdated'
    WHEN EXISTS (
        SELECT 1 FROM runs AS later INDEXED BY by_submission
        WHERE later.submission = runs.submission AND later.created > runs.created AND {_IS_JUDGEMENT}
        AND later.task_version = runs.task_version AND later.device = runs.device
        AND (later.timing_method IS runs.timing_method OR NOT later.ranked OR NOT runs.ranked)
    ) THEN 'rejudged'
END"""
_ON_PUBLIC_CASES = "NOT (:has_rules AND id IN (SELECT run FROM final_runs))"
COUNTS = f"ranked AND {_ON_PUBLIC_CASES} AND {EXCLUSION} IS NULL"


class Counting:
    """Asks `EXCLUSION` of a store. Without rules, every task and version counts, whenever it was sent."""

    def __init__(self, store: Store, rules: Rules | None, with_teams: bool = True) -> None:
        self._store, self.final = store, published_final(store, rules) if rules else None
        schedule = rules.schedule if rules else Schedule()
        self._values = {
            "with_teams": with_teams,
            "has_rules": rules is not None,
            "versions": rules.versions if rules else {},
            "start_s": schedule.start and schedule.start.timestamp(),
            "deadline_s": schedule.deadline and schedule.deadline.timestamp(),
            "final": self.final and self.final.number,
        }

    def query(self, query: str, **values: object) -> list[Any]:
        """Runs a query that uses `EXCLUSION` or `COUNTS`."""
        return self._store.query(query, **self._values, **values)

    def summaries(self, where: str, **values: object) -> list[Summary]:
        return self._store.select(where, **self._values, **values)

    def exclusions(self, run_ids: Iterable[str]) -> dict[str, Exclusion]:
        """Gives the reason for each of these runs that does not count."""
        rows = self.query(f"SELECT id, {EXCLUSION} FROM runs WHERE id IN :ids", ids=list(run_ids))
        return {run_id: Exclusion(word) for run_id, word in rows if word}  # type: ignore[call-arg]

    def exclusion(self, run_id: str) -> Exclusion | None:
        return self.exclusions([run_id]).get(run_id)

    def of_submissions(self, submission_ids: Iterable[str]) -> list[Summary]:
        """Lists the ranked runs of these submissions that count, on the public cases."""
        return self.summaries(f"submission IN :ids AND +{COUNTS}", ids=list(submission_ids))

    def record(self, id_prefix: str) -> StoredRun:
        run = self._store.load(id_prefix)
        return StoredRun(run, self._store.withdrawal(run.submission), self.exclusion(run.id))

    def change(self, run: Run, change: Change, reason: str) -> None:
        """Applies to the run's submission what a user has asked for. A choice replaces the team's last."""
        store, submission = self._store, run.submission
        if change == "withdraw":
            store.withdraw(submission, reason)
        elif change == "reinstate":
            store.reinstate(submission)
        elif change == "unchoose":
            if not store.write(
                "DELETE FROM chosen_entries WHERE submission = :id RETURNING 1", id=submission
            ):
                raise InputError("That submission was not chosen for the final.")
        elif self.of_submissions([submission]):
            team = "coalesce((SELECT team FROM members WHERE key = :author), :author)"
            query = f"REPLACE INTO chosen_entries VALUES ({team}, :task, :id)"
            store.write(query, author=name_key(run.author), task=run.task, id=submission)
        else:
            why = exclusion.reason if (exclusion := self.exclusion(run.id)) else "it is not ranked"
            raise InputError(f"That run cannot go to the final, because {why}.")

    def unjudged(self) -> list[Summary]:
        """Gives a run of each submission that might count, but has no judgement by the present version.

        An entry that could not be read, or that has only ever been unsupported, has nothing to wait for. One
        that had a time still waits if it has since been accepted where it could not be timed.
        """
        return self.summaries(
            f"""NOT altered AND (
                verdict IN ('judge_error', 'task_error')
                OR NOT {_IS_PRESENT} AND device != 'none' AND {_IS_JUDGEMENT}
            ) AND {REJUDGEABLE} AND coalesce({EXCLUSION}, 'outdated') = 'outdated' AND NOT EXISTS (
                SELECT 1 FROM runs AS present INDEXED BY by_submission
                WHERE present.submission = runs.submission AND {_IS_JUDGEMENT} AND {_IS_PRESENT}
                AND (present.ranked OR present.verdict != 'accepted' OR NOT runs.ranked)
            ) GROUP BY +submission ORDER BY received_s"""
        )

    def listing(
        self, task: str | None, author: str | None, limit: int, offset: int = 0
    ) -> list[dict[str, Any]]:
        """Gives the history as `history --json` writes it. A team's has what its members judged locally."""
        members = self.query("SELECT key FROM members WHERE team = :team", team=name_key(author or ""))
        authors = [author, *(key for (key,) in members)] if author else []
        runs = self._store.history(task, *authors, limit=limit, offset=offset)
        excluded = self.exclusions(run.id for run in runs)
        return [
            run._asdict()
            | {"ranked": bool(run.ranked), "altered": bool(run.altered), "excluded": excluded.get(run.id)}
            | {"withdrawn": excluded.get(run.id) is Exclusion.WITHDRAWN}
            for run in runs
        ]
