"""KernelGYM's tasks, from request to answer. Callers choose the ids, and an id is held to one request."""

import asyncio
import logging
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace
from starlette.exceptions import HTTPException

from kernelcup.model.entry import digest_of
from kernelcup.model.errors import InputError
from kernelcup.model.run import Run
from kernelcup.model.submission import now
from kernelcup.protocol.jobs import Progress
from kernelcup.server.evaluate.answers import Answers, Kept
from kernelcup.server.evaluate.kernelgym import Answer, Request, answer_from, answer_without_run
from kernelcup.server.evaluate.queue import Queue

WAITING = Progress("waiting")

log = logging.getLogger(__name__)


@dataclass
class Evaluation:
    request: Request
    work: asyncio.Future[Run] = field(init=False)
    answer: asyncio.Future[Answer] = field(default_factory=asyncio.Future)
    submitted_at: str = field(default_factory=now)
    progress: Progress = WAITING


class Evaluations:
    """Only the event loop's thread may use it."""

    def __init__(self, queue: Queue, answers: Answers) -> None:
        self._queue, self._answers = queue, answers
        self._unfinished: dict[str, Evaluation] = {}

    async def evaluate(self, requests: list[Request]) -> list[Answer]:
        """Takes all of them or none. A request that is sent again gets the answer to its first sending."""
        if len({request.task_id for request in requests}) < len(requests):
            raise InputError("Two tasks of the batch have the same `task_id`.")
        known = [self._known(request) for request in requests]
        self._queue.require_room(known.count(None))
        pending = [answer or self._begin(request) for request, answer in zip(requests, known, strict=True)]
        # The work goes on if its caller stops waiting, since KernelGYM's client then asks again.
        return [answer if isinstance(answer, Answer) else await asyncio.shield(answer) for answer in pending]

    def status(self, task_id: str) -> dict[str, object]:
        if (evaluation := self._unfinished.get(task_id)) is None:
            answer = self.answer(task_id)
            known = {"status": answer.status, "progress": 100.0, "error_message": answer.error_message}
        elif (progress := evaluation.progress).stage == "waiting":
            waiting = [key for key, other in self._unfinished.items() if other.progress.stage == "waiting"]
            known = {"status": "pending", "progress": 0.0, "queue_position": waiting.index(task_id) + 1}
        else:
            known = {"status": "processing", "progress": 100 * progress.done / (progress.total or 1)}
        return {"task_id": task_id, **known}

    def answer(self, task_id: str) -> Answer:
        if task_id in self._unfinished:
            raise HTTPException(404, f"The task {task_id} has no result yet.")
        if (kept := self._answers.find(task_id)) is None:
            raise HTTPException(404, f"The task {task_id[:100]} is not known here. Send it again.")
        return msgspec.json.decode(kept.document, type=Answer)

    async def cancel(self, task_id: str) -> None:
        if (evaluation := self._unfinished.get(task_id)) is None:
            raise HTTPException(404, f"No task {task_id[:100]} is waiting or being judged.")
        evaluation.work.cancel()
        await asyncio.shield(evaluation.answer)

    def _known(self, request: Request) -> Answer | asyncio.Future[Answer] | None:
        task_id, digest = request.task_id, _digest(request)
        taken = HTTPException(409, f"The `task_id` {task_id} belongs to another request. Choose a new one.")
        if evaluation := self._unfinished.get(task_id):
            if _digest(evaluation.request) != digest:
                raise taken
            return evaluation.answer
        if request.force_refresh or (kept := self._answers.find(task_id)) is None:
            return None
        if kept.digest != digest:
            raise taken
        answer = msgspec.json.decode(kept.document, type=Answer)
        return answer if answer.is_judgement else None

    def _begin(self, request: Request) -> asyncio.Future[Answer]:
        # After a restart, the id's earlier answer must not pass for this request's.
        self._answers.forget(request.task_id)
        evaluation, queue = Evaluation(request), self._queue
        work = queue.judge.submit(
            request.submission(),
            queue.options(request.choices, request.limits),
            on_progress=lambda progress: setattr(evaluation, "progress", progress),
        )
        self._unfinished[request.task_id] = evaluation
        evaluation.work = queue.hold(work)
        evaluation.work.add_done_callback(lambda _: self._finish(evaluation))
        return evaluation.answer

    def _finish(self, evaluation: Evaluation) -> None:
        request, work, submitted_at = evaluation.request, evaluation.work, evaluation.submitted_at
        if work.cancelled():
            answer = answer_without_run(request.task_id, "The task was cancelled.", submitted_at)
        elif error := work.exception():
            log.error("The task %r could not be judged.", request.task_id, exc_info=error)
            answer = answer_without_run(request.task_id, f"It could not be judged: {error!r}", submitted_at)
        else:
            answer = answer_from(work.result(), request, submitted_at)
        self._answers.keep(request.task_id, Kept(_digest(request), msgspec.json.encode(answer)))
        del self._unfinished[request.task_id]
        evaluation.answer.set_result(answer)


def _digest(request: Request) -> str:
    return digest_of(msgspec.to_builtins(replace(request, force_refresh=False)))
