"""The server's own JSON routes. They take a token as `Authorization: Bearer`, and never a cookie.

Here and in the other routes, what clients poll is `async`: it only reads a few rows, which takes a third of
the time of a turn in a thread.
"""

from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from msgspec.structs import replace

from kernelcup.contest.messages import Boards, History, Overview, Status, Upload, WithdrawalReason
from kernelcup.contest.roster import Member
from kernelcup.contest.rules import Reason, Refusal
from kernelcup.formats.statements import TaskStatement
from kernelcup.model import VERSION
from kernelcup.model.submission import new_id
from kernelcup.results.counting import Change, StoredRun
from kernelcup.results.ranking import Standings
from kernelcup.server.exchanges import as_json, decoded, in_turn, service_of, token_holder

Limit = Annotated[int, Query(ge=1, description="An answer has at most 1,000, whatever the limit.")]
Position = Annotated[int, Query(ge=0, le=1 << 41)]

DESCRIPTION = """Send your token as `Authorization: Bearer TOKEN`. The routes of popcorn-cli also take
it as `X-Popcorn-Cli-Id`. A refusal has its reason in `detail`."""
REFERENCE = "#/components/schemas/{name}"
TOKEN: dict[str, Any] = {"security": [{"token": []}]}
MOST_LISTED = 1000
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
    return shape | (TOKEN if needs_token else {})


def describe_types(document: dict[str, Any]) -> None:
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(_types)
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}


@router.get("/health")
def health(request: Request) -> Response:
    """Answers 200 while the server can take entries, and 507 while its disk is full or failing."""
    service_of(request).check_disk()
    return as_json({"status": "ok", "version": VERSION, "phase": service_of(request).scoreboard.phase()})


@router.get("/api/contest", openapi_extra=_shape(Overview, needs_token=False))
def contest(request: Request) -> Response:
    """The contest's name, times, limits and devices."""
    return as_json(service_of(request).overview())


@router.get("/api/tasks", openapi_extra=_shape(list[TaskStatement], needs_token=False))
def tasks(request: Request) -> Response:
    """Every task, from the start on."""
    return as_json(service_of(request).statements(token_holder(request)))


@router.get("/api/tasks/{name:path}", openapi_extra=_shape(TaskStatement, needs_token=False))
def task(request: Request, name: str) -> Response:
    """A task's description, public cases, tolerance and starter."""
    return as_json(service_of(request).statement(token_holder(request), name))


@router.get("/api/boards", openapi_extra=_shape(Boards, needs_token=False))
async def boards(
    request: Request,
    task: str | None = None,
    every_run: Annotated[bool, Query(alias="all")] = False,
    after: str | None = None,
) -> Response:
    """The public boards, with each team's best run or with all that count. `next` leads to further rows."""
    service = service_of(request)
    question = (service.statement(token_holder(request), task).name if task else None, every_run, after)
    key = ("boards", service.scoreboard.phase(), *question)
    return as_json(service.scoreboard.kept(key, lambda: msgspec.json.encode(service.boards(*question))))


@router.get("/api/standings", openapi_extra=_shape(Standings, needs_token=False))
async def standings(request: Request, offset: Position = 0) -> Response:
    """The public standings: each team's points over all tasks, for up to 1,000 teams from `offset` on."""
    scoreboard = service_of(request).scoreboard

    def encoded() -> bytes:
        whole = scoreboard.standings()
        return msgspec.json.encode(replace(whole, rows=whole.rows[offset : offset + MOST_LISTED]))

    return as_json(scoreboard.kept(("standings", scoreboard.phase(), offset), encoded))


@router.post("/api/submissions", openapi_extra=_shape(Status, Upload))
async def send(request: Request) -> Response:
    """Queues an entry. Once this has answered, the entry will be judged, even after a crash."""
    service, member, body = service_of(request), _member(request), await request.body()
    return as_json(await in_turn(lambda at: service.submit(member, decoded(body, Upload), at, new_id())))


@router.get("/api/submissions", openapi_extra=_shape(list[Status]))
async def submissions(
    request: Request, task: str | None = None, limit: Limit = 100, before: Position = 0
) -> Response:
    """Your team's submissions, the newest first. With `before`, those whose numbers are lower."""
    return as_json(service_of(request).statuses(_member(request), task, min(limit, MOST_LISTED), before))


@router.get("/api/submissions/{number}", openapi_extra=_shape(Status))
async def submission(request: Request, number: int) -> Response:
    """A submission's place in the queue, its progress, or its verdict and the id of its run."""
    return as_json(service_of(request).status(_member(request), number))


@router.get("/api/runs", openapi_extra=_shape(History))
def runs(
    request: Request,
    task: str | None = None,
    author: str | None = None,
    limit: Limit = 100,
    offset: Position = 0,
) -> Response:
    """Your team's runs, the newest first. An organiser gets every team's."""
    return as_json(
        service_of(request).history(_member(request), task, author, min(limit, MOST_LISTED), offset)
    )


@router.get("/api/runs/{run}", openapi_extra=_shape(StoredRun))
def record(request: Request, run: str) -> Response:
    """One of your team's runs, with its source. After the deadline, ranked runs need no token."""
    return as_json(service_of(request).record(token_holder(request), run))


@router.post("/api/runs/{run}/{change}", openapi_extra=_shape(StoredRun, WithdrawalReason))
async def change_run(request: Request, run: str, change: Change) -> Response:
    """Chooses your team's run for the final, undoes that, or withdraws it. An organiser can reinstate it."""
    member = _member(request)
    reason = decoded(await request.body() or b"{}", WithdrawalReason).reason
    return as_json(await run_in_threadpool(service_of(request).change, member, run, change, reason))


@router.get("/api/queue", openapi_extra=_shape(list[Status]))
def queue(request: Request) -> Response:
    """For an organiser: every unjudged submission in its order, then the latest that are done."""
    service, member = service_of(request), _member(request)
    waiting = service.queue(member)
    done = [status for status in service.all_statuses(member, len(waiting) + JUDGED_IN_QUEUE) if status.run]
    return as_json(waiting + done[:JUDGED_IN_QUEUE])


def _member(request: Request) -> Member:
    if member := token_holder(request):
        return member
    raise Refusal(Reason.TOKEN, "That takes a token. Put the one from your invitation in $KERNELCUP_TOKEN.")
