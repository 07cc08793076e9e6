"""KernelGYM's tasks, from request to answer. Callers choose the ids, and an id is held to one request."""

import asyncio
import contextlib
import logging
import sqlite3
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace
from starlette.exceptions import HTTPException

from kernelcup.model.entry import digest_of
from kernelcup.model.errors import InputError
from kernelcup.model.options import Limits, Options
from kernelcup.model.run import Run
from kernelcup.model.submission import now
from kernelcup.server.evaluate.kernelgym import Answer, GymTask, answer_from
from kernelcup.server.evaluate.queue import Queue, Work

KEPT_ANSWERS = 20_000

log = logging.getLogger(__name__)


class Unfinished(NamedTuple):
    digest: str
    work: Work
    answer: asyncio.Task[Answer]


class Evaluations:
    """The latest answers are on disk, so a restart loses none. Only the event loop's thread may use this."""

    def __init__(self, queue: Queue, path: Path) -> None:
        self.queue = queue
        self.trouble: str | None = None
        """Why the latest answer could not be kept."""
        self._unfinished: dict[str, Unfinished] = {}
        try:
            self._answers = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._answers.executescript(
                """PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                   CREATE TABLE IF NOT EXISTS answers (id TEXT UNIQUE, digest TEXT, document BLOB)"""
            )
        except sqlite3.Error as error:
            raise InputError(f"The server cannot keep its answers in {path}: {error}.") from None

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._answers.close()

    async def evaluate(self, requests: list[GymTask]) -> list[Answer]:
        """Takes all of them or none. A request that is sent again gets the answer to its first sending."""
        if len({request.task_id for request in requests}) < len(requests):
            raise InputError("Two tasks of the batch have the same `task_id`.")
        known = [self._known(request) for request in requests]
        self.queue.require_room(known.count(None))
        pending = [answer or self._begin(request) for request, answer in zip(requests, known, strict=True)]
        # The work goes on if its caller stops waiting, since KernelGYM's client then asks again.
        return [answer if isinstance(answer, Answer) else await asyncio.shield(answer) for answer in pending]

    def status(self, task_id: str) -> dict[str, object]:
        waiting = [key for key, task in self._unfinished.items() if task.work.progress.stage == "waiting"]
        if task_id in waiting:
            return {"status": "pending", "progress": 0.0, "queue_position": waiting.index(task_id) + 1}
        if task := self._unfinished.get(task_id):
            progress = task.work.progress
            return {"status": "processing", "progress": 100 * progress.done / (progress.total or 1)}
        answer = self.answer(task_id)
        return {"status": answer.status, "progress": 100.0, "error_message": answer.error_message}

    def answer(self, task_id: str) -> Answer:
        if task_id in self._unfinished:
            raise HTTPException(404, f"The task {task_id} has no result yet.")
        if (kept := self._kept(task_id)) is None:
            raise HTTPException(404, f"The task {task_id[:100]} is not known here. Send it again.")
        return kept[1]

    async def cancel(self, task_id: str) -> None:
        if (task := self._unfinished.get(task_id)) is None:
            raise HTTPException(404, f"No task {task_id[:100]} is waiting or being judged.")
        task.work.future.cancel()
        await asyncio.shield(task.answer)

    def _kept(self, task_id: str) -> tuple[str, Answer] | None:
        """Gives the digest of the request that was last answered under this id, and its answer."""
        row = self._answers.execute("SELECT digest, document FROM answers WHERE id = ?", [task_id]).fetchone()
        return (row[0], msgspec.json.decode(row[1], type=Answer)) if row else None

    def _known(self, request: GymTask) -> Answer | asyncio.Task[Answer] | None:
        answer: Answer | asyncio.Task[Answer] | None
        if task := self._unfinished.get(task_id := request.task_id):
            digest, answer = task.digest, task.answer
        elif not request.force_refresh and (kept := self._kept(task_id)):
            digest, answer = kept[0], kept[1] if kept[1].is_judgement else None
        else:
            return None
        if digest != _digest(request):
            raise HTTPException(409, f"The `task_id` {task_id} belongs to another request. Choose a new one.")
        return answer

    def _begin(self, request: GymTask) -> asyncio.Task[Answer]:
        # After a restart, the id's earlier answer must not pass for this request's.
        self._answers.execute("DELETE FROM answers WHERE id = ?", [request.task_id])
        limits = self.queue.allowed(Limits(timeout_s=request.timeout, build_timeout_s=request.timeout))
        submission, options = request.submission(), Options(mode=request.mode, **asdict(limits))
        work = self.queue.hold(lambda tell: self.queue.judge.submit(submission, options, on_progress=tell))
        answer = asyncio.create_task(self._finish(request, work.future))
        self._unfinished[request.task_id] = Unfinished(_digest(request), work, answer)
        return answer

    async def _finish(self, request: GymTask, run: asyncio.Future[Run]) -> Answer:
        task_id, submitted_at = request.task_id, now()
        await asyncio.wait([run])
        digest = self._unfinished.pop(task_id).digest
        if run.cancelled():
            answer = Answer(task_id, submitted_at, error_message="The task was cancelled.")
        elif error := run.exception():
            log.error("The task %r could not be judged.", task_id, exc_info=error)
            answer = Answer(task_id, submitted_at, error_message=f"It could not be judged: {error!r}")
        else:
            answer = answer_from(run.result(), request, submitted_at)
        try:
            row = task_id, digest, msgspec.json.encode(answer)
            newest = self._answers.execute("REPLACE INTO answers VALUES (?, ?, ?)", row).lastrowid
            self._answers.execute("DELETE FROM answers WHERE rowid <= ? - ?", [newest, KEPT_ANSWERS])
            self.trouble = None
        except sqlite3.Error as failure:
            # Whoever waits for the answer gets it even if the disk is full.
            self.trouble = f"An answer could not be kept: {failure}."
            log.error(self.trouble)
        return answer


def _digest(request: GymTask) -> str:
    return digest_of(msgspec.to_builtins(replace(request, force_refresh=False)))
