"""Submissions and their runs. None is ever changed or deleted: a withdrawal is a record too."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from typing_extensions import Self

from kernelcup.model.entry import Entry, digest_of
from kernelcup.model.errors import InputError
from kernelcup.model.run import Run, Withdrawal
from kernelcup.model.submission import Submission, moment, name_key, now
from kernelcup.results.database import Database

DEFAULT_PATH = "kernelcup.db"
REASON_CHARACTERS = 2000


class NoSuchRun(InputError):
    pass


class BoardKey(NamedTuple):
    task: str
    task_version: str
    device: str
    timing_method: str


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
        return BoardKey(self.task, self.task_version, self.device, self.timing_method or "clock")


_RUN_COLUMNS = Summary._fields[:-1]
_RECEIVED = "(SELECT received FROM submissions WHERE id = runs.submission)"
_WITHDRAWN = "submission IN (SELECT submission FROM withdrawn)"
_IN_A_FINAL = "id IN (SELECT run FROM final_runs)"
REJUDGEABLE = f"mode = 'leaderboard' AND NOT ({_WITHDRAWN} OR {_IN_A_FINAL} OR submission IN never_rejudged)"
_OF_TASK = "(:task IS NULL OR task = :task COLLATE NOCASE)"


class Store(Database):
    def save(self, *runs: Run) -> None:
        """Stores all of the runs or none, durably."""
        with self.transaction():
            for run in runs:
                self.insert(run)

    def receive(self, submission: Submission, task: str) -> None:
        """Records a submission, judged or not, unless it is known."""
        with self.transaction():
            self.put(
                "submissions",
                id=submission.id,
                received=submission.received,
                task=task,
                author=submission.entry.author,
                entry=self._put_entry(submission.entry),
                metadata=submission.metadata,
            )

    def withdraw(self, submission_id: str, reason: str) -> None:
        """Takes a submission off the boards, with every run that it has had or will have."""
        if not 0 < len(reason := reason.strip()) <= REASON_CHARACTERS:
            raise InputError(f"Give a reason, of up to {REASON_CHARACTERS:,} characters.")
        with self.transaction():
            if earlier := self.withdrawal(submission_id):
                raise InputError(f"That submission is already withdrawn: {earlier.reason}")
            self.put("withdrawals", submission=submission_id, reason=reason, created=now())

    def reinstate(self, submission_id: str) -> None:
        """Undoes a withdrawal, which stays on record."""
        query = """INSERT INTO reinstatements SELECT submission, created, :now FROM withdrawn
                   WHERE submission = :id RETURNING 1"""
        if not self.write(query, now=now(), id=submission_id):
            raise InputError("That submission is not withdrawn.")

    def withdrawal(self, submission_id: str) -> Withdrawal | None:
        rows = self.query("SELECT reason, created FROM withdrawn WHERE submission = :id", id=submission_id)
        return Withdrawal(*rows[0]) if rows else None

    def load(self, id_prefix: str) -> Run:
        prefix = id_prefix.strip().lower()
        rows = self.query(
            """SELECT details.document, entries.document FROM details JOIN entries ON entry = key
               WHERE id >= :prefix AND id < :prefix || 'g' LIMIT 2""",
            prefix=prefix,
        )
        if len(rows) != 1 or not prefix:
            found = "more than one run" if rows else "no run"
            raise NoSuchRun(f"{self.path} has {found} whose id begins with '{id_prefix}'.")
        with self.naming_errors():
            details, entry = msgspec.json.decode(rows[0][0]), self._whole_entry(rows[0][1])
            return msgspec.convert(details | {"entry": entry}, Run)

    def by_commit(self, task: str | None) -> list[Run]:
        """Gives the runs that `gate --all` saved, without their sources."""
        query = f"""SELECT document FROM runs JOIN details USING (id) WHERE mode = 'benchmark' AND {_OF_TASK}
                    AND json_extract(document, '$.commit') IS NOT NULL AND NOT {_WITHDRAWN}"""
        documents = (msgspec.json.decode(text) for (text,) in self.query(query, task=task))
        with self.naming_errors():
            return [
                msgspec.convert(run | {"entry": {"name": run["name"], "files": {}}}, Run) for run in documents
            ]

    def submission(self, submission_id: str) -> Submission:
        ((received, task, metadata, entry),) = self.query(
            """SELECT received, task, metadata, document FROM submissions JOIN entries ON entry = key
               WHERE id = :id""",
            id=submission_id,
        )
        with self.naming_errors():
            sent = msgspec.convert(self._whole_entry(entry), Entry)
            known = {"received": received, "task": task, "metadata": msgspec.json.decode(metadata)}
        return Submission(entry=sent, id=submission_id, **known)

    def select(self, where: str, **values: object) -> list[Summary]:
        query = f"SELECT {', '.join(_RUN_COLUMNS)}, {_RECEIVED} FROM runs WHERE {where}"
        return [Summary._make(row) for row in self.query(query, **values)]

    def history(
        self, task: str | None = None, *authors: str, limit: int = -1, offset: int = 0
    ) -> list[Summary]:
        """Lists the runs of these authors, or of all, newest first, whether or not they count."""
        where = f"{_OF_TASK} AND author_key IN :keys" if authors else _OF_TASK
        values = {"task": task, "keys": [*map(name_key, authors)], "limit": limit, "offset": offset}
        return self.select(f"{where} ORDER BY created DESC LIMIT :limit OFFSET :offset", **values)

    def summaries(self, run_ids: Iterable[str]) -> list[Summary]:
        return self.select("id IN :ids", ids=list(run_ids))

    def runs_of(self, submission_ids: Iterable[str]) -> list[Summary]:
        """Lists the runs of these submissions, oldest first, without those of any final."""
        where = f"submission IN :ids AND NOT {_IN_A_FINAL} ORDER BY created"
        return self.select(where, ids=list(submission_ids))

    def chosen(self) -> list[str]:
        """Lists the chosen submissions, whether or not they still count, with the latest choice last."""
        return [id_ for (id_,) in self.query("SELECT submission FROM chosen_entries ORDER BY rowid")]

    def to_rejudge(self, task: str) -> list[Summary]:
        """Gives a run for each author's source, oldest first. One sent twice keeps its earlier time."""
        first = f"""SELECT id, min(received_s) FROM runs WHERE {_OF_TASK} AND {REJUDGEABLE}
                    GROUP BY author_key, digest"""
        return self.select(f"id IN (SELECT id FROM ({first})) ORDER BY received_s", task=task)

    def clock_cause(self, run_id: str) -> str | None:
        """Tells why a GPU's run was timed by the judge's clock. A CPU's run has no such cause."""
        query = "SELECT json_extract(document, '$.benchmarks[0].not_replayed') FROM details WHERE id = :id"
        return next((cause for (cause,) in self.query(query, id=run_id)), None)

    def runs_like(self, submission: Submission, task: str) -> list[Summary]:
        """Lists the runs of the same source under the same name, author and metadata, oldest first."""
        entry = submission.entry
        where = """digest = :digest AND task = :task AND name = :name AND author = :author AND (
                   :metadata = (SELECT metadata FROM submissions WHERE submissions.id = submission)
                   OR submission IN unknown_metadata) ORDER BY created"""
        same = {"digest": entry.digest, "name": entry.name, "author": entry.author}
        return self.select(where, task=task, metadata=submission.metadata, **same)

    def lendable(self, digest: str, task: str) -> list[Summary]:
        """Lists the runs in which a source was really judged, newest first. A withdrawn source has none."""
        source = "digest = :digest AND task = :task"
        where = f"""{source} AND NOT EXISTS (SELECT 1 FROM runs WHERE {source} AND {_WITHDRAWN})
                    GROUP BY created ORDER BY created DESC"""
        return self.select(where, digest=digest, task=task)

    def task_names(self) -> list[str]:
        return [name for (name,) in self.query("SELECT DISTINCT task FROM runs")]

    def insert(self, run: Run, withdrawal: Withdrawal | None = None) -> bool:
        """Says whether the run was new. The caller must hold a transaction."""
        is_new = not self.query("SELECT 1 FROM runs WHERE id = :id", id=run.id)
        if is_new:
            self.receive(run.as_submission(), run.task)
            details = msgspec.to_builtins(run)
            del details["entry"]
            row = dict(zip(_RUN_COLUMNS, Summary.of(run), strict=False))
            self.put(
                "runs", **row, author_key=name_key(run.author), received_s=moment(run.received).timestamp()
            )
            self.put("details", id=run.id, entry=self._put_entry(run.entry), document=details)
        elif self.load(run.id) != run:
            raise InputError(f"{self.path} already has a different run with the id {run.id}.")
        if withdrawal:
            self.put("withdrawals", submission=run.submission, **msgspec.structs.asdict(withdrawal))
        return is_new

    def _put_entry(self, entry: Entry) -> str:
        """Gives the entry's key. Each file of a folder is kept once, however many entries have it."""
        document = msgspec.to_builtins(entry)
        if self.query("SELECT 1 FROM entries WHERE key = :key", key=(key := digest_of(document))):
            return key
        if len(entry.files) + len(entry.assets) > 1:
            document["file_keys"] = {}
            for kind in ("files", "assets"):
                keys = document["file_keys"][kind] = {}
                for name, content in document.pop(kind).items():
                    keys[name] = digest_of(content)
                    self.put("files", key=keys[name], content=content)
        self.put("entries", key=key, document=document)
        return key

    def _whole_entry(self, stored: str) -> dict[str, Any]:
        """Gives a stored entry's document with its files back in it."""
        document: dict[str, Any] = msgspec.json.decode(stored)
        for kind, keys in document.pop("file_keys", {}).items():
            contents = dict(self.query("SELECT * FROM files WHERE key IN :keys", keys=list(keys.values())))
            document[kind] = {name: contents.get(key) for name, key in keys.items()}
        return document
