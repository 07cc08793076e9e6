"""The routes of popcorn-cli, GPU MODE's client. Its ids are integers, and its scores are seconds."""

from http import HTTPStatus
from typing import Any

import anyio
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from kernelcup.contest.messages import Status
from kernelcup.contest.roster import Member
from kernelcup.contest.rules import Reason, Refusal
from kernelcup.model.errors import InputError
from kernelcup.model.run import Run, Verdict
from kernelcup.report import text
from kernelcup.server.exchanges import as_json, service_of, submit_file, token_holder
from kernelcup.server.routes import MOST_LISTED, TOKEN, Limit

TOKEN_HEADER = "X-Popcorn-Cli-Id"
HOW_TO_JOIN = "Ask the organiser for a token, and write `cli_id: TOKEN` into ~/.popcorn.yaml."
# The client exits with an error, and prints the reason, for these three words alone.
FAILURES = {Verdict.TIMEOUT: "timed_out", Verdict.VIOLATION: "hacked"}
OTHER_FAILURE = "failed"
POLL_S = 0.25
FORM = {
    "type": "object",
    "required": ["file"],
    "properties": {"file": {"type": "string", "format": "binary"}},
}
FILE = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": FORM}}}}

router = APIRouter(tags=["popcorn-cli"])


@router.get("/auth/init")
def register() -> Response:
    """Always refuses, and says how to get a token."""
    raise InputError(f"This server has no registration. {HOW_TO_JOIN}")


@router.get("/leaderboards")
def leaderboards(request: Request) -> Response:
    """Every task, from the start on."""
    statements = service_of(request).statements(None)
    return as_json(
        [
            {"name": statement.name, "description": statement.description, "task": {}}
            for statement in statements
        ]
    )


@router.get("/gpus/{board}")
def gpus(request: Request, board: str) -> Response:
    """The devices that judge. A submission may name any."""
    service = service_of(request)
    service.statement(None, board)
    return as_json([name.replace("/", "-") for name in service.capacity.devices])


@router.post("/submission/{board}/{gpu}/{mode}", openapi_extra=TOKEN | FILE)
async def send(request: Request, board: str, gpu: str, mode: str) -> Response:
    """Queues the form's part `file`: a source, or a zip or tar of a folder."""
    _, status = await _submit(request, board, mode)
    return as_json({"status": "accepted", "details": {"id": status.number}, **_queue(request, status)})


@router.get("/user/submissions", openapi_extra=TOKEN)
def submissions(request: Request, leaderboard: str | None = None, limit: Limit = 100) -> Response:
    """Your team's submissions, the newest first."""
    statuses = service_of(request).statuses(_member(request), leaderboard, min(limit, MOST_LISTED))
    return as_json([_summary(status) for status in statuses if not status.withdrawn])


@router.get("/user/submissions/{number}", openapi_extra=TOKEN)
async def submission(request: Request, number: int) -> Response:
    """One of your team's submissions, with its source and its result."""
    service, member = service_of(request), _member(request)
    status = _unless_withdrawn(request, member, number)
    files = service.store.submission(status.submission).entry.files
    sources = [source if len(files) == 1 else f"# {name}\n{source}" for name, source in files.items()]
    job = {"status": "pending" if status.state == "queued" else "running", "error": None}
    if status.run:
        job = _job(service.record(member, status.run).run)
    details = {"user_id": status.member, "code": text.printable("\n".join(sources)), "job": job}
    return as_json(_summary(status) | details | _queue(request, status))


@router.delete("/user/submissions/{number}", openapi_extra=TOKEN)
def delete(request: Request, number: int) -> Response:
    """Withdraws it. It still counts towards the limits."""
    service, member = service_of(request), _member(request)
    service.check_change(member, status := _unless_withdrawn(request, member, number), "withdraw")
    service.store.withdraw(status.submission, "deleted with popcorn-cli")
    return as_json({"status": "ok"})


@router.post("/{board}/{gpu}/{mode}", openapi_extra=TOKEN | FILE)
async def send_and_wait(request: Request, board: str, gpu: str, mode: str) -> Response:
    """Queues the file and answers with its result, as profiles and older clients expect."""
    service, (member, status) = service_of(request), await _submit(request, board, mode)
    while not status.run:
        if await request.is_disconnected():
            return Response()
        await anyio.sleep(POLL_S)
        status = await run_in_threadpool(service.status, member, status.number)
    run = (await run_in_threadpool(service.record, member, status.run)).run
    # On this route, the client exits with an error only if the HTTP status is one.
    if error := _job(run)["error"]:
        detail = f"Submission {status.number}: {error}\n{text.printable(run.output)}".rstrip()
        return as_json({"detail": detail}, HTTPStatus.UNPROCESSABLE_ENTITY)
    result = {
        "id": status.number,
        "verdict": run.verdict,
        "message": run.message,
        **_runs(status)[0],
        "benchmarks": [{"params": case.params, "time_us": case.time_us} for case in run.benchmarks],
        "kernels": run.profile.kernels if run.profile else [],
        "output": run.output,
    }
    return as_json({"results": [result]})


def _member(request: Request) -> Member:
    if token := request.headers.get(TOKEN_HEADER):
        return service_of(request).roster.member(token)
    if member := token_holder(request):
        return member
    raise InputError(f"The header {TOKEN_HEADER} is missing. {HOW_TO_JOIN}")


async def _submit(request: Request, board: str, mode: str) -> tuple[Member, Status]:
    member = _member(request)
    async with request.form(max_files=1) as form:
        return member, await submit_file(request, member, form, lambda entry: board, mode)


def _unless_withdrawn(request: Request, member: Member, number: int) -> Status:
    if (status := service_of(request).status(member, number)).withdrawn:
        raise Refusal(Reason.NOT_FOUND, f"Submission {number} was withdrawn.")
    return status


def _summary(status: Status) -> dict[str, Any]:
    return {
        "id": status.number,
        "leaderboard_name": _ascii(status.task),
        "file_name": _ascii(status.name),
        "submission_time": status.received,
        "done": status.state == "done",
        "runs": _runs(status),
    }


def _runs(status: Status) -> list[dict[str, Any]]:
    device = _ascii(status.device or "")
    outcome = {
        "passed": status.verdict is Verdict.ACCEPTED,
        "score": status.score_us and status.score_us / 1e6,
    }
    run = {"mode": status.mode, "runner": device, "gpu_type": device, "secret": False, **outcome}
    return [run] if status.run else []


def _job(run: Run) -> dict[str, str | None]:
    if run.verdict is Verdict.ACCEPTED:
        return {"status": "succeeded", "error": None}
    error = text.printable(f"{run.verdict}\n{run.message}")
    return {"status": FAILURES.get(run.verdict, OTHER_FAILURE), "error": error}


def _queue(request: Request, status: Status) -> dict[str, Any]:
    queue = {
        "runner": "kernelcup",
        "gpu": service_of(request).capacity.devices[0],
        "queued_jobs": status.place,
    }
    return {"runner_queue": queue if status.place else None}


def _ascii(name: str) -> str:
    """The client cuts names at a count of bytes, and crashes if that falls within a character."""
    return text.one_line(name).encode("ascii", "replace").decode()
