"""Submissions and their runs. None is ever changed or deleted: a withdrawal is a record too."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from typing_extensions import Self

from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.model.run import Run, Withdrawal
from kernelcup.model.submission import Submission, moment, name_key, now
from kernelcup.results.database import Database, as_text
from kernelcup.results.entries import put_entry, whole_entry

Change = Literal["choose", "unchoose", "withdraw", "reinstate"]

BoardKey = tuple[str, str, str, str]
"""A task, its version, a device and a timing method."""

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
    def board(self) -> BoardKey:
        return self.task, self.task_version, self.device, self.timing_method or "clock"


_RUN_COLUMNS = Summary._fields[:-1]
_RECEIVED = "(SELECT received FROM submissions WHERE id = runs.submission)"
_WITHDRAWN = "submission IN (SELECT submission FROM withdrawn)"
_IN_A_FINAL = "id IN (SELECT run FROM final_runs)"
REJUDGEABLE = f"mode = 'leaderboard' AND NOT ({_WITHDRAWN} OR {_IN_A_FINAL} OR submission IN never_rejudged)"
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
        with self.database.transaction():
            self.database.put(
                "submissions",
                id=submission.id,
                received=submission.received,
                task=task,
                author=submission.entry.author,
                entry=put_entry(self.database, submission.entry),
                metadata=as_text(submission.metadata),
            )

    def change(self, run: Run, change: Change, reason: str = "") -> None:
        """Applies to the run's submission what a user has asked for."""
        if change == "choose":
            self.choose(run)
        elif change == "unchoose":
            self.unchoose(run)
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

    def withdrawn(self, submission_ids: Iterable[str]) -> set[str]:
        query = "SELECT submission FROM withdrawn WHERE submission IN (SELECT value FROM json_each(:ids))"
        return {id_ for (id_,) in self.database.query(query, ids=as_text(list(submission_ids)))}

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
            details, entry = msgspec.json.decode(rows[0][0]), whole_entry(self.database, rows[0][1])
            return msgspec.convert(details | {"entry": entry}, Run)

    def by_commit(self, task: str | None) -> list[Run]:
        """Gives the runs that `gate --all` saved, without their sources."""
        query = f"""SELECT document FROM runs JOIN details USING (id) WHERE mode = 'benchmark' AND {_OF_TASK}
                    AND json_extract(document, '$.commit') IS NOT NULL AND NOT {_WITHDRAWN}"""
        documents = (msgspec.json.decode(text) for (text,) in self.database.query(query, task=task))
        with self.database.naming_errors():
            return [
                msgspec.convert(run | {"entry": {"name": run["name"], "files": {}}}, Run) for run in documents
            ]

    def submission(self, submission_id: str) -> Submission:
        ((received, task, metadata, entry),) = self.database.query(
            """SELECT received, task, metadata, document FROM submissions JOIN entries ON entry = key
               WHERE id = :id""",
            id=submission_id,
        )
        with self.database.naming_errors():
            sent = msgspec.convert(whole_entry(self.database, entry), Entry)
            known = {"received": received, "task": task, "metadata": msgspec.json.decode(metadata)}
        return Submission(entry=sent, id=submission_id, **known)

    def select(self, where: str, **values: object) -> list[Summary]:
        query = f"SELECT {', '.join(_RUN_COLUMNS)}, {_RECEIVED} FROM runs WHERE {where}"
        return [Summary._make(row) for row in self.database.query(query, **values)]

    def history(
        self, task: str | None = None, *authors: str, limit: int = -1, offset: int = 0
    ) -> list[Summary]:
        """Lists the runs of these authors, or of all, newest first, whether or not they count."""
        where = f"{_OF_TASK} AND author_key IN (SELECT value FROM json_each(:keys))" if authors else _OF_TASK
        values = {"task": task, "keys": as_text([*map(name_key, authors)]), "limit": limit, "offset": offset}
        return self.select(f"{where} ORDER BY created DESC LIMIT :limit OFFSET :offset", **values)

    def summaries(self, run_ids: Iterable[str]) -> list[Summary]:
        return self.select("id IN (SELECT value FROM json_each(:ids))", ids=as_text(list(run_ids)))

    def runs_of(self, submission_ids: Iterable[str]) -> list[Summary]:
        """Lists the runs of these submissions, oldest first, without those of any final."""
        where = f"submission IN (SELECT value FROM json_each(:ids)) AND NOT {_IN_A_FINAL} ORDER BY created"
        return self.select(where, ids=as_text(list(submission_ids)))

    def choose(self, run: Run) -> None:
        """Makes the run's submission its team's entry for the final, in place of an earlier choice."""
        query = """REPLACE INTO chosen_entries
                   VALUES (coalesce((SELECT team FROM members WHERE key = :key), :key), :task, :submission)"""
        with self.database.transaction():
            self.database.query(query, key=name_key(run.author), task=run.task, submission=run.submission)

    def unchoose(self, run: Run) -> None:
        with self.database.transaction():
            query = "DELETE FROM chosen_entries WHERE submission = :id RETURNING 1"
            if not self.database.query(query, id=run.submission):
                raise InputError("That submission was not chosen for the final.")

    def chosen(self) -> list[str]:
        """Lists the chosen submissions, whether or not they still count, with the latest choice last."""
        return [id_ for (id_,) in self.database.query("SELECT submission FROM chosen_entries ORDER BY rowid")]

    def to_rejudge(self, task: str) -> list[Summary]:
        """Gives a run for each author's source, oldest first. One sent twice keeps its earlier time."""
        first = f"""SELECT id, min(received_s) FROM runs WHERE {_OF_TASK} AND {REJUDGEABLE}
                    GROUP BY author_key, digest"""
        return self.select(f"id IN (SELECT id FROM ({first})) ORDER BY received_s", task=task)

    def twins(self, run: Run) -> list[Summary]:
        """Lists the runs that `rejudge` takes for one entry: the same author's, of the same source."""
        where = f"(digest, task, +author_key) = (:digest, :task, :author) AND {REJUDGEABLE}"
        return self.select(where, digest=run.entry.digest, task=run.task, author=name_key(run.author))

    def clock_cause(self, run_id: str) -> str | None:
        """Tells why a GPU's run was timed by the judge's clock. A CPU's run has no such cause."""
        query = "SELECT json_extract(document, '$.benchmarks[0].not_replayed') FROM details WHERE id = :id"
        return next((cause for (cause,) in self.database.query(query, id=run_id)), None)

    def runs_like(self, submission: Submission, task: str) -> list[Summary]:
        """Lists the runs of the same source under the same name, author and metadata, oldest first."""
        entry = submission.entry
        where = """digest = :digest AND task = :task AND name = :name AND author = :author AND (
                   :metadata = (SELECT metadata FROM submissions WHERE submissions.id = submission)
                   OR submission IN unknown_metadata) ORDER BY created"""
        same = {"digest": entry.digest, "name": entry.name, "author": entry.author}
        return self.select(where, task=task, metadata=as_text(submission.metadata), **same)

    def lendable(self, digest: str, task: str) -> list[Summary]:
        """Lists the runs in which a source was really judged, newest first. A withdrawn source has none."""
        source = "digest = :digest AND task = :task"
        where = f"""{source} AND NOT EXISTS (SELECT 1 FROM runs WHERE {source} AND {_WITHDRAWN})
                    GROUP BY created ORDER BY created DESC"""
        return self.select(where, digest=digest, task=task)

    def task_names(self) -> list[str]:
        return [name for (name,) in self.database.query("SELECT DISTINCT task FROM runs")]

    def _insert(self, run: Run, withdrawal: Withdrawal | None) -> bool:
        is_new = not self.database.query("SELECT 1 FROM runs WHERE id = :id", id=run.id)
        if is_new:
            self.receive(run.as_submission(), run.task)
            details = msgspec.to_builtins(run)
            del details["entry"]
            row = dict(zip(_RUN_COLUMNS, Summary.of(run), strict=False))
            self.database.put(
                "runs", **row, author_key=name_key(run.author), received_s=moment(run.received).timestamp()
            )
            entry = put_entry(self.database, run.entry)
            self.database.put("details", id=run.id, entry=entry, document=as_text(details))
        elif self.load(run.id) != run:
            raise InputError(f"{self.path} already has a different run with the id {run.id}.")
        if withdrawal:
            self.database.put("withdrawals", submission=run.submission, **msgspec.structs.asdict(withdrawal))
        return is_new
