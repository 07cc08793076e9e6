"""Submissions and their runs. None is ever changed or deleted: a withdrawal is a record too."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import msgspec

from kernelcup.model.entry import Entry, digest_of
from kernelcup.model.errors import InputError
from kernelcup.model.run import Run, Withdrawal
from kernelcup.model.submission import Submission, name_key, now
from kernelcup.results.database import Database, as_text

Change = Literal["choose", "withdraw", "reinstate"]

DEFAULT_PATH = "kernelcup.db"
REASON_CHARACTERS = 2000


class NoSuchRun(InputError):
    pass


class Summary(NamedTuple):
    """A run without its cases and sources."""

    id: str
    created: str
    task: str
    task_version: str
    device: str
    timing_method: str | None
    author: str
    name: str
    digest: str
    mode: str
    verdict: str
    ranked: bool
    score_us: float | None
    uncertainty_us: float | None
    speedup: float | None
    speed_of_light: float | None
    altered: bool
    submission: str
    received: str

    @classmethod
    def of(cls, run: Run) -> Self:
        environment = run.environment
        apart = {"device": environment.device, "timing_method": environment.timing_method}
        values = msgspec.structs.asdict(run) | apart | {"digest": run.entry.digest}
        return cls._make(values[field] for field in cls._fields)

    @property
    def board(self) -> tuple[str, str, str, str]:
        return self.task, self.task_version, self.device, self.timing_method or "clock"


_RUN_COLUMNS = Summary._fields[:-1]
_SUMMARIES = f"""SELECT {", ".join(_RUN_COLUMNS)},
                 (SELECT received FROM submissions WHERE submissions.id = submission) FROM runs"""
_WITHDRAWN = "submission IN (SELECT submission FROM withdrawn)"
_OF_TASK = "(:task IS NULL OR task = :task COLLATE NOCASE)"


class Store:
    def __init__(self, path: Path, writing: bool = False) -> None:
        """A store that is only read need not exist, and is not created."""
        self.path = path
        self.database = Database(path, writing)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()

    def add(self, records: Iterable[tuple[Run, Withdrawal | None]]) -> int:
        """Stores all of the runs or none, durably, and counts those that were new."""
        with self.database.transaction():
            return sum(self._insert(run, withdrawal) for run, withdrawal in records)

    def save(self, run: Run) -> None:
        self.add([(run, None)])

    def receive(self, submission: Submission, task: str) -> None:
        """Records a submission, judged or not, unless it is known."""
        entry = msgspec.to_builtins(submission.entry)
        key = digest_of(entry)
        with self.database.transaction():
            self.database.put("entries", key=key, document=as_text(entry))
            self.database.put(
                "submissions",
                id=submission.id,
                received=submission.received,
                task=task,
                author=submission.entry.author,
                entry=key,
                metadata=as_text(submission.metadata),
            )

    def change(self, run: Run, change: Change, reason: str = "") -> None:
        """Applies to the run's submission what a user has asked for."""
        if change == "choose":
            self.choose(run)
        elif change == "withdraw":
            self.withdraw(run.submission, reason)
        else:
            self.reinstate(run.submission)

    def withdraw(self, submission_id: str, reason: str) -> None:
        """Takes a submission off the boards, with every run that it has had or will have."""
        if not 0 < len(reason := reason.strip()) <= REASON_CHARACTERS:
            raise InputError(f"Give a reason, of up to {REASON_CHARACTERS:,} characters.")
        with self.database.transaction():
            query = "SELECT reason FROM withdrawn WHERE submission = :id"
            for (earlier,) in self.database.query(query, id=submission_id):
                raise InputError(f"That submission is already withdrawn: {earlier}")
            self.database.put("withdrawals", submission=submission_id, reason=reason, created=now())

    def reinstate(self, submission_id: str) -> None:
        """Undoes a withdrawal, which stays on record."""
        query = """INSERT INTO reinstatements SELECT submission, created, :now FROM withdrawn
                   WHERE submission = :id RETURNING 1"""
        with self.database.transaction():
            if not self.database.query(query, now=now(), id=submission_id):
                raise InputError("That submission is not withdrawn.")

    def withdrawal(self, run_id: str) -> Withdrawal | None:
        query = "SELECT reason, withdrawn.created FROM runs JOIN withdrawn USING (submission) WHERE id = :id"
        rows = self.database.query(query, id=run_id)
        return Withdrawal(*rows[0]) if rows else None

    def load(self, id_prefix: str) -> Run:
        prefix = id_prefix.strip().lower()
        rows = self.database.query(
            """SELECT details.document, entries.document FROM details JOIN entries ON entry = key
               WHERE id >= :prefix AND id < :prefix || 'g' LIMIT 2""",
            prefix=prefix,
        )
        if len(rows) != 1 or not prefix:
            found = "more than one run" if rows else "no run"
            raise NoSuchRun(f"{self.path} has {found} whose id begins with '{id_prefix}'.")
        with self.database.naming_errors():
            details, entry = map(msgspec.json.decode, rows[0])
            return msgspec.convert(details | {"entry": entry}, Run)

    def submission(self, submission_id: str) -> Submission:
        ((received, task, metadata, entry),) = self.database.query(
            """SELECT received, task, metadata, document FROM submissions JOIN entries ON entry = key
               WHERE id = :id""",
            id=submission_id,
        )
        with self.database.naming_errors():
            sent = msgspec.json.decode(entry, type=Entry)
            known = {"received": received, "task": task, "metadata": msgspec.json.decode(metadata)}
        return Submission(entry=sent, id=submission_id, **known)

    def history(self, task: str | None = None, author: str | None = None, limit: int = -1) -> list[Summary]:
        """Lists runs from the newest to the oldest."""
        where = f"{_OF_TASK} AND author_key = :author" if author else _OF_TASK
        return self._summaries(
            f"{where} ORDER BY created DESC LIMIT :limit",
            task=task,
            author=author and name_key(author),
            limit=limit,
        )

    def listing(self, task: str | None, author: str | None, limit: int) -> list[dict[str, Any]]:
        """Gives the history as `history --json` writes it."""
        withdrawn = {submission for (submission,) in self.database.query("SELECT submission FROM withdrawn")}
        return [
            run._asdict()
            | {
                "ranked": bool(run.ranked),
                "altered": bool(run.altered),
                "withdrawn": run.submission in withdrawn,
            }
            for run in self.history(task, author, limit)
        ]

    def ranked(self, task: str | None = None, authors: Iterable[str] | None = None) -> list[Summary]:
        """Lists the ranked runs that are not withdrawn. `authors` are keys of names."""
        where = f"+ranked AND NOT {_WITHDRAWN} AND {_OF_TASK}"
        if authors is not None:
            where += " AND author_key IN (SELECT value FROM json_each(:authors))"
        return self._summaries(where, task=task, authors=as_text(list(authors or ())))

    def summaries(self, run_ids: Iterable[str]) -> list[Summary]:
        return self._summaries("id IN (SELECT value FROM json_each(:ids))", ids=as_text(list(run_ids)))

    def choose(self, run: Run) -> None:
        """Makes the run's submission its team's entry for the final, in place of an earlier choice."""
        if not run.ranked or self.withdrawal(run.id):
            raise InputError("Only a ranked run that is not withdrawn can go to the final.")
        query = """REPLACE INTO chosen_entries
                   VALUES (coalesce((SELECT team FROM members WHERE key = :key), :key), :task, :submission)"""
        with self.database.transaction():
            self.database.query(query, key=name_key(run.author), task=run.task, submission=run.submission)

    def chosen(self) -> set[str]:
        """Includes an author's other submissions of a chosen source, since `rejudge` keeps only one."""
        query = """SELECT twin.submission FROM chosen_entries CROSS JOIN runs AS chosen USING (submission)
                   JOIN runs AS twin ON twin.digest = chosen.digest AND twin.task = chosen.task
                   WHERE twin.author_key = chosen.author_key AND twin.ranked
                   AND chosen.submission NOT IN (SELECT submission FROM withdrawn)"""
        return {submission for (submission,) in self.database.query(query)}

    def to_rejudge(self, task: str) -> list[Summary]:
        """Gives a run for each author's source, oldest first. One sent twice keeps its earlier time."""
        first = f"""SELECT runs.id, min(received) FROM runs JOIN submissions ON submissions.id = submission
                    WHERE runs.task = :task COLLATE NOCASE AND mode = 'leaderboard' AND NOT {_WITHDRAWN}
                    AND submission NOT IN never_rejudged GROUP BY author_key, digest"""
        runs = self._summaries(f"id IN (SELECT id FROM ({first}))", task=task)
        return sorted(runs, key=lambda run: run.received)

    def clock_cause(self, run_id: str) -> str | None:
        """Tells why a GPU's run was timed by the judge's clock. A CPU's run has no such cause."""
        query = "SELECT json_extract(document, '$.benchmarks[0].not_replayed') FROM details WHERE id = :id"
        return next((cause for (cause,) in self.database.query(query, id=run_id)), None)

    def personal_bests(self, task: str | None = None) -> list[Summary]:
        """Gives each author's best run on each board."""
        # Beside min(), SQLite takes the other columns from the row that holds the minimum.
        best = f"""SELECT id, min(score_us) FROM runs INDEXED BY standings WHERE ranked AND NOT {_WITHDRAWN}
                   AND {_OF_TASK} GROUP BY task, task_version, device, timing_method, author_key"""
        return self._summaries(f"id IN (SELECT id FROM ({best}))", task=task)

    def runs_like(self, submission: Submission, task: str) -> list[Summary]:
        """Lists the runs of the same source under the same name, author and metadata, oldest first."""
        entry = submission.entry
        where = """digest = :digest AND task = :task AND name = :name AND author = :author AND (
                   :metadata = (SELECT metadata FROM submissions WHERE submissions.id = submission)
                   OR submission IN unknown_metadata) ORDER BY created"""
        same = {"digest": entry.digest, "name": entry.name, "author": entry.author}
        return self._summaries(where, task=task, metadata=as_text(submission.metadata), **same)

    def lendable(self, digest: str, task: str) -> list[Summary]:
        """Lists the runs in which a source was really judged, or none if it was ever withdrawn."""
        source = "digest = :digest AND task = :task"
        where = f"""{source} AND NOT EXISTS (SELECT 1 FROM runs WHERE {source} AND {_WITHDRAWN})
                    GROUP BY created ORDER BY created"""
        return self._summaries(where, digest=digest, task=task)

    def task_names(self) -> list[str]:
        return [name for (name,) in self.database.query("SELECT DISTINCT task FROM runs")]

    def _insert(self, run: Run, withdrawal: Withdrawal | None) -> bool:
        is_new = not self.database.query("SELECT 1 FROM runs WHERE id = :id", id=run.id)
        if is_new:
            self.receive(run.as_submission(), run.task)
            details = msgspec.to_builtins(run)
            entry = details.pop("entry")
            row = dict(zip(_RUN_COLUMNS, Summary.of(run), strict=False))
            self.database.put("runs", **row, author_key=name_key(run.author))
            self.database.put("entries", key=digest_of(entry), document=as_text(entry))
            self.database.put("details", id=run.id, entry=digest_of(entry), document=as_text(details))
        elif self.load(run.id) != run:
            raise InputError(f"{self.path} already has a different run with the id {run.id}.")
        if withdrawal:
            self.database.put("withdrawals", submission=run.submission, **msgspec.structs.asdict(withdrawal))
        return is_new

    def _summaries(self, where: str, **values: object) -> list[Summary]:
        return [Summary._make(row) for row in self.database.query(f"{_SUMMARIES} WHERE {where}", **values)]
