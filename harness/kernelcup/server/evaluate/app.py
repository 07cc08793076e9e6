"""The routes, who may call them, and how a refusal is worded."""

import base64
import contextlib
import secrets
import time
from types import ModuleType
from typing import TypeVar, cast

import msgspec
import psutil
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kernelcup.formats.uploads import MAX_UPLOAD_BYTES
from kernelcup.model.errors import InputError
from kernelcup.model.submission import now
from kernelcup.protocol.http import TOKEN_VARIABLE
from kernelcup.server.evaluate import kernelgym, orders
from kernelcup.server.evaluate.answers import Answers
from kernelcup.server.evaluate.evaluations import Evaluations
from kernelcup.server.evaluate.queue import Queue
from kernelcup.server.exchanges import as_json
from kernelcup.sweep.pool import Order
from kernelcup.sweep.remote import Line, Offer

Body = TypeVar("Body")

LINES = "application/x-ndjson"


def make_app(queue: Queue, answers: Answers, token: str) -> FastAPI:
    """Waits until the devices are ready. Without a token, whoever can connect may call."""
    capacity, started = queue.judge.capacity, time.monotonic()
    offer = Offer(capacity._replace(width=min(capacity.width, queue.places)), queue.judge.pool.timers)
    evaluations = Evaluations(queue, answers)

    async def authorise(request: Request) -> None:
        # A page in a browser can reach loopback too.
        if "origin" in request.headers:
            raise HTTPException(403, "This server takes no requests from web pages.")
        if token and not secrets.compare_digest(_token_in(request), token.encode()):
            raise HTTPException(401, f"This server needs its token. Set ${TOKEN_VARIABLE} to it.")

    app, router = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(authorise)])

    @router.post("/evaluate")
    async def evaluate(request: Request) -> Response:
        (answer,) = await evaluations.evaluate([await _read(request, kernelgym.Request)])
        return as_json(answer)

    @router.post("/evaluate/batch")
    async def evaluate_batch(request: Request) -> Response:
        batch, submitted_at = await _read(request, kernelgym.Batch), now()
        results = await evaluations.evaluate(batch.tasks)
        completed = sum(answer.status == "completed" for answer in results)
        return as_json(
            {
                "batch_id": batch.batch_id,
                "batch_status": "completed",
                "total_tasks": len(results),
                "completed_tasks": completed,
                "failed_tasks": len(results) - completed,
                "results": results,
                "submitted_at": submitted_at,
                "completed_at": now(),
            }
        )

    @router.get("/status/{task_id:path}")
    async def status(task_id: str) -> Response:
        return as_json(evaluations.status(task_id))

    @router.get("/results/{task_id:path}")
    async def results(task_id: str) -> Response:
        return as_json(evaluations.answer(task_id))

    @router.delete("/tasks/{task_id:path}")
    async def cancel(task_id: str) -> Response:
        await evaluations.cancel(task_id)
        return as_json({"message": f"The task {task_id} was cancelled."})

    @router.get("/api/judge")
    async def describe() -> Response:
        return Response(orders.encode(Line(result=offer)), media_type=LINES)

    @router.post("/api/judge")
    async def judge(request: Request) -> Response:
        lines = orders.answer(await _read(request, Order, msgspec.msgpack), queue)
        # The header keeps nginx from holding the heartbeats back.
        return StreamingResponse(lines, media_type=LINES, headers={"X-Accel-Buffering": "no"})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        judging = min(len(queue), capacity.device_count)
        report = {
            "status": "unhealthy" if answers.trouble else "healthy",
            "error": answers.trouble,
            "timestamp": now(),
            "gpu_status": {"devices": capacity.devices, "count": capacity.device_count},
            "queue_status": {
                "pending": len(queue) - judging,
                "processing": judging,
                "completed": queue.finished,
            },
            "memory_usage": {"memory_percent": psutil.virtual_memory().percent},
            "active_tasks": len(queue),
            "total_processed": queue.finished,
            "uptime": time.monotonic() - started,
        }
        return as_json(report, 503 if answers.trouble else 200)

    app.include_router(router)
    for kind in (InputError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    return app


def _token_in(request: Request) -> bytes:
    """KernelGYM's client can send no header, but its library turns a password in the URL into one."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip().encode()


async def _read(request: Request, kind: type[Body], encoding: ModuleType = msgspec.json) -> Body:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_UPLOAD_BYTES:
            raise HTTPException(413, f"The request is over the limit of {MAX_UPLOAD_BYTES >> 20} MiB.")
    try:
        return cast(Body, encoding.decode(content, type=kind, strict=False))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"The request cannot be read: {error}.") from None


def _refuse(request: Request, error: Exception) -> Response:
    """KernelGYM gives a reason as `message` in some refusals, and as `detail` in others."""
    refusal = error if isinstance(error, HTTPException) else HTTPException(400, str(error))
    body = {"message": refusal.detail, "detail": refusal.detail, "timestamp": now()}
    kind = {"error": "RequestValidationError", "error_code": "VALIDATION_ERROR"}
    response = as_json(body | kind if refusal.status_code == 400 else body, refusal.status_code)
    response.headers.update(refusal.headers or {})
    return response
