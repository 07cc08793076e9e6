"""The server's own JSON routes. They take a token as `Authorization: Bearer`, and never a cookie.

Here and in the other routes, what clients poll is `async`: it only reads a few rows, which takes a third of
the time of a turn in a thread.
"""

import functools
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from kernelcup.contest.messages import Boards, History, Overview, Status, StoredRun, Upload, WithdrawalReason
from kernelcup.contest.roster import Member
from kernelcup.contest.rules import Reason, Refusal
from kernelcup.contest.standings import Results, Standings
from kernelcup.formats.statements import TaskStatement
from kernelcup.model import VERSION
from kernelcup.model.errors import InputError
from kernelcup.results.store import Change
from kernelcup.server.exchanges import as_json, service_of, submit

Body = TypeVar("Body")
Limit = Annotated[int, Query(ge=1, le=1 << 41)]

DESCRIPTION = """Send your token as `Authorization: Bearer TOKEN`, or to the routes of popcorn-cli as
`X-Popcorn-Cli-Id`. A refusal has its reason in `detail`."""
REFERENCE = "#/components/schemas/{name}"
KEPT_ANSWERS = 32
JUDGED_IN_QUEUE = 50

router = APIRouter(tags=["kernelcup"])
_types: dict[str, Any] = {}


def _shape(answer: object, body: object = None, needs_token: bool = True) -> dict[str, Any]:
    """FastAPI cannot describe msgspec's types, so each route names its own."""

    def content(kind: object) -> dict[str, Any]:
        (schema,), components = msgspec.json.schema_components([kind], ref_template=REFERENCE)
        _types.update(components)
        return {"content": {"application/json": {"schema": schema}}}

    shape: dict[str, Any] = {"responses": {"200": content(answer)}}
    if body:
        shape["requestBody"] = content(body)
    return shape | ({"security": [{"token": []}]} if needs_token else {})


def describe_types(document: dict[str, Any]) -> None:
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(_types)
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}


@router.get("/health")
async def health(request: Request) -> Response:
    """Answers while the server and its store work."""
    return as_json({"status": "ok", "version": VERSION, "phase": service_of(request).scoreboard.phase()})


@router.get("/api/contest", openapi_extra=_shape(Overview, needs_token=False))
def contest(request: Request) -> Response:
    """The contest's name, times, limits and devices."""
    return as_json(service_of(request).overview())


@router.get("/api/tasks", openapi_extra=_shape(list[TaskStatement], needs_token=False))
def tasks(request: Request) -> Response:
    """Every task, from the start on."""
    return as_json(service_of(request).statements(_viewer(request)))


@router.get("/api/tasks/{name:path}", openapi_extra=_shape(TaskStatement, needs_token=False))
def task(request: Request, name: str) -> Response:
    """A task's description, public cases, tolerance and starter."""
    return as_json(service_of(request).statement(_viewer(request), name))


@router.get("/api/boards", openapi_extra=_shape(Boards, needs_token=False))
async def boards(
    request: Request, task: str | None = None, every_run: Annotated[bool, Query(alias="all")] = False
) -> Response:
    """The public boards, with each team's best run, or with all that are ranked."""
    service = service_of(request)
    name = service.statement(_viewer(request), task).name if task else None
    if every_run:
        return as_json(await run_in_threadpool(service.whole_boards, name))
    return as_json(_encoded_boards(service.scoreboard.public(), name))


@router.get("/api/standings", openapi_extra=_shape(Standings, needs_token=False))
async def standings(request: Request) -> Response:
    """The public standings: each team's points over all tasks."""
    return as_json(service_of(request).scoreboard.public().standings)


@router.post("/api/submissions", openapi_extra=_shape(Status, Upload))
async def send(request: Request) -> Response:
    """Queues an entry. Once this has answered, the entry will be judged, even after a crash."""
    member = _member(request)
    body = await request.body()
    return as_json(await submit(request, member, lambda: _decoded(body, Upload)))


@router.get("/api/submissions", openapi_extra=_shape(list[Status]))
async def submissions(request: Request, task: str | None = None, limit: Limit = 100) -> Response:
    """Your team's submissions, the newest first."""
    return as_json(service_of(request).statuses(_member(request), task, limit))


@router.get("/api/submissions/{number}", openapi_extra=_shape(Status))
async def submission(request: Request, number: int) -> Response:
    """A submission's place in the queue, its progress, or its verdict and the id of its run."""
    return as_json(service_of(request).status(_member(request), number))


@router.get("/api/runs", openapi_extra=_shape(History))
def runs(
    request: Request, task: str | None = None, author: str | None = None, limit: Limit = 100
) -> Response:
    """Your team's runs, the newest first. An organiser gets every team's."""
    return as_json(service_of(request).history(_member(request), task, author, limit))


@router.get("/api/runs/{run}", openapi_extra=_shape(StoredRun))
def record(request: Request, run: str) -> Response:
    """One of your team's runs, with its source. After the deadline, ranked runs need no token."""
    return as_json(service_of(request).record(_viewer(request), run))


@router.post("/api/runs/{run}/{change}", openapi_extra=_shape(StoredRun, WithdrawalReason))
async def change_run(request: Request, run: str, change: Change) -> Response:
    """Chooses your team's run for the final, or withdraws it with a reason. An organiser can reinstate it."""
    member = _member(request)
    reason = _decoded(await request.body() or b"{}", WithdrawalReason).reason
    return as_json(await run_in_threadpool(service_of(request).change, member, run, change, reason))


@router.get("/api/queue", openapi_extra=_shape(list[Status]))
def queue(request: Request) -> Response:
    """For an organiser: every unjudged submission in its order, then the latest that are done."""
    return as_json(service_of(request).queue(_member(request), JUDGED_IN_QUEUE))


@functools.lru_cache(KEPT_ANSWERS)
def _encoded_boards(results: Results, task: str | None) -> bytes:
    chosen = [board for board in results.boards if task in (None, board.task)]
    return msgspec.json.encode(Boards(chosen, results.standings.phase))


def _viewer(request: Request) -> Member | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return service_of(request).roster.member(token) if scheme.lower() == "bearer" else None


def _member(request: Request) -> Member:
    if member := _viewer(request):
        return member
    raise Refusal(Reason.TOKEN, "That takes a token. Put the one from your invitation in $KERNELCUP_TOKEN.")


def _decoded(body: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"The request cannot be read: {error}.") from None
