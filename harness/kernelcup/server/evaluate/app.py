"""The routes, who may call them, and how a refusal is worded."""

import asyncio
import base64
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import psutil
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kernelcup.model import VERSION
from kernelcup.model.errors import InputError
from kernelcup.model.submission import now
from kernelcup.protocol.http import TOKEN_VARIABLE
from kernelcup.server.evaluate import kernelgym
from kernelcup.server.evaluate.evaluations import Evaluations
from kernelcup.server.evaluate.queue import Queue, Work
from kernelcup.server.exchanges import Safeguards, as_json, decoded
from kernelcup.sweep.pool import Order
from kernelcup.sweep.remote import HEARTBEAT_S, Line, Offer

ENTRIES_BY_KIND = {"run": 1, "compare": 2, "check": 0}
LINES = "application/x-ndjson"


def make_app(evaluations: Evaluations, token: str) -> FastAPI:
    """Waits until the devices are ready. Without a token, whoever can connect may call."""
    queue = evaluations.queue
    capacity, started = queue.judge.capacity, time.monotonic()
    offer = Offer(capacity._replace(width=min(capacity.width, queue.places)), queue.judge.pool.timers)

    async def authorise(request: Request) -> None:
        # A page in a browser can reach loopback too.
        if "origin" in request.headers:
            raise HTTPException(403, "This server takes no requests from web pages.")
        if token and not secrets.compare_digest(_token_in(request), token.encode()):
            raise HTTPException(401, f"This server needs its token. Set ${TOKEN_VARIABLE} to it.")

    app, router = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(authorise)])

    @router.post("/evaluate")
    async def evaluate(request: Request) -> Response:
        task = decoded(await request.body(), kernelgym.GymTask, strict=False)
        return as_json((await evaluations.evaluate([task]))[0])

    @router.post("/evaluate/batch")
    async def evaluate_batch(request: Request) -> Response:
        batch, submitted_at = decoded(await request.body(), kernelgym.Batch, strict=False), now()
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
        return as_json({"task_id": task_id, **evaluations.status(task_id)})

    @router.get("/results/{task_id:path}")
    async def results(task_id: str) -> Response:
        return as_json(evaluations.answer(task_id))

    @router.delete("/tasks/{task_id:path}")
    async def cancel(task_id: str) -> Response:
        await evaluations.cancel(task_id)
        return as_json({"message": f"The task {task_id} was cancelled."})

    @router.get("/api/judge")
    async def describe() -> Response:
        return Response(_encoded(Line(result=offer)), media_type=LINES)

    @router.post("/api/judge")
    async def judge(request: Request) -> Response:
        """This is the server's side of `Judge(server=URL)`."""
        order = _admitted(decoded(await request.body(), Order, msgspec.msgpack, strict=False), queue)
        queue.require_room(1)
        lines = _lines(queue.hold(lambda on_progress: queue.judge.pool.submit(order, on_progress)))
        # The header keeps nginx from holding the heartbeats back.
        return StreamingResponse(lines, media_type=LINES, headers={"X-Accel-Buffering": "no"})

    @app.get("/health")
    async def health() -> Response:
        judging = min(len(queue), capacity.device_count)
        report = {
            "status": "unhealthy" if evaluations.trouble else "healthy",
            "error": evaluations.trouble,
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
        return as_json(report, 503 if evaluations.trouble else 200)

    app.include_router(router)
    app.add_middleware(Safeguards)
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


def _admitted(order: Order, queue: Queue) -> Order:
    if order.release != VERSION:
        raise InputError(f"The server runs kernelcup {VERSION}, and this is {order.release}. Use the same.")
    if order.task.data_folders:
        raise InputError(f"The inputs of {order.task.name} are files, and a server reads none for a caller.")
    if len(order.submissions) != ENTRIES_BY_KIND[order.kind]:
        raise InputError(f"An order to {order.kind} cannot have {len(order.submissions)} entries.")
    timeout_s = order.limits.timeout_s or order.task.timeout_s(order.choices.mode)
    limits = queue.allowed(replace(order.limits, timeout_s=timeout_s))
    return replace(order, task=replace(order.task, is_untrusted=True), limits=limits)


async def _lines(work: Work) -> AsyncIterator[bytes]:
    """Gives the answer to an order. Closing it stops the work."""
    try:
        while not work.future.done():
            yield _encoded(Line(progress=work.progress))
            await asyncio.wait([work.future], timeout=HEARTBEAT_S)
        yield _encoded(Line(result=work.future.result()))
    except Exception as error:
        yield _encoded(Line(refusal=str(error) if isinstance(error, InputError) else repr(error)))
    finally:
        work.future.cancel()


def _encoded(line: Line[Any]) -> bytes:
    return msgspec.json.encode(line) + b"\n"


def _refuse(request: Request, error: Exception) -> Response:
    """KernelGYM gives a reason as `message` in some refusals, and as `detail` in others."""
    refusal = error if isinstance(error, HTTPException) else HTTPException(400, str(error))
    body = {"message": refusal.detail, "detail": refusal.detail, "timestamp": now()}
    kind = {"error": "RequestValidationError", "error_code": "VALIDATION_ERROR"}
    response = as_json(body | kind if refusal.status_code == 400 else body, refusal.status_code)
    response.headers.update(refusal.headers or {})
    return response
