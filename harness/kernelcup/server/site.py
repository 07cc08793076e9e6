"""The routes that a browser uses. Its cookie holds the token."""

import contextlib
import hmac
from collections.abc import AsyncIterator
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, RedirectResponse
from starlette.datastructures import FormData

from kernelcup.contest.roster import Member
from kernelcup.contest.rules import Reason, Refusal
from kernelcup.model.errors import InputError
from kernelcup.results.store import Change
from kernelcup.server.exchanges import service_of, submit_file
from kernelcup.server.pages import Pages

Whole = Annotated[bool, Query(alias="all")]

COOKIE = "kernelcup_token"
COOKIE_LIFETIME_S = 30 * 24 * 3600
LISTED_SUBMISSIONS = 200
JUDGED_IN_QUEUE = 20
SEE_OTHER = 303

router = APIRouter(include_in_schema=False)


@router.get("/")
async def home(request: Request, is_whole: Whole = False) -> Response:
    service = service_of(request)
    # The page shows only what a stranger may see, since the projector's browser may be an organiser's.
    results, statements = service.scoreboard.public(), service.statements(None)
    standings = _pages(request).standings(results, is_whole)
    return _page(request, "home", standings=standings, statements=statements, leaders=results.scoring)


@router.get("/tasks/{name:path}")
async def task(request: Request, name: str, is_whole: Whole = False) -> Response:
    service = service_of(request)
    statement = service.statement(_viewer(request), name)
    boards = _pages(request).boards(service.scoreboard.public(), statement.name, is_whole)
    return _page(request, "task", statement=statement, drawn_boards=boards)


@router.get("/starters/{name:path}")
def starter(request: Request, name: str) -> Response:
    statement = service_of(request).statement(_viewer(request), name)
    if statement.starter is None or len(statement.starter.files) != 1:
        raise Refusal(Reason.NOT_FOUND, f"{statement.name} has no starter of one file.")
    (source,) = statement.starter.files.values()
    saved_as = {"Content-Disposition": 'attachment; filename="submission.py"'}
    return Response(source, media_type="text/plain", headers=saved_as)


@router.get("/sign-in")
def sign_in_form(request: Request) -> Response:
    return _page(request, "sign_in", complaint=None)


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    _refuse_other_sites(request)
    async with request.form(max_files=0) as form:
        token = str(form.get("token", "")).strip()
    member = service_of(request).roster.member(token)
    response = RedirectResponse("/organiser" if member.team.is_organiser else "/submissions", SEE_OTHER)
    is_secure = request.url.scheme == "https"
    response.set_cookie(COOKIE, token, COOKIE_LIFETIME_S, secure=is_secure, httponly=True, samesite="lax")
    return response


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    async with _form(request):
        response = RedirectResponse("/", SEE_OTHER)
    response.delete_cookie(COOKIE)
    return response


@router.get("/submissions")
def submissions(request: Request, task: str = "") -> Response:
    service, member = service_of(request), _member(request)
    statuses, chosen = service.statuses(member, None, LISTED_SUBMISSIONS), service.store.chosen()
    closed = None
    try:
        service.check_open(member)
    except Refusal as refusal:
        closed = str(refusal)
    return _page(
        request,
        "submissions",
        closed=closed,
        statuses=statuses,
        chosen=chosen,
        final_runs=service.final_runs(member),
        statements=service.statements(member),
        selected=task,
    )


@router.post("/submissions")
async def send(request: Request) -> Response:
    async with _form(request) as (member, form):
        status = await submit_file(
            request, member, form, str(form.get("task", "")), str(form.get("mode", ""))
        )
    return RedirectResponse(f"/submissions/{status.number}", SEE_OTHER)


@router.get("/submissions/{number}")
async def submission(request: Request, number: int) -> Response:
    status = service_of(request).status(_member(request), number)
    if status.run:
        return RedirectResponse(f"/runs/{status.run}", SEE_OTHER)
    return _page(request, "waiting", status=status)


@router.get("/runs/{run_id}")
def run(request: Request, run_id: str) -> Response:
    service, viewer = service_of(request), _viewer(request)
    record = service.record(viewer, run_id)
    is_own = viewer is not None and service.may_change(viewer, record.run)
    is_chosen = is_own and record.run.submission in service.store.chosen()
    return _page(
        request, "run", run=record.run, withdrawn=record.withdrawn, is_own=is_own, is_chosen=is_chosen
    )


@router.post("/runs/{run_id}")
async def change_run(request: Request, run_id: str, action: Change) -> Response:
    async with _form(request) as (member, form):
        await run_in_threadpool(
            service_of(request).change, member, run_id, action, str(form.get("reason", ""))
        )
    return RedirectResponse(f"/runs/{quote(run_id)}", SEE_OTHER)


@router.get("/organiser")
def organiser(request: Request, is_whole: Whole = False) -> Response:
    service = service_of(request)
    queue = service.queue(_member(request), JUDGED_IN_QUEUE)
    standings = _pages(request).standings(service.scoreboard.live(), is_whole)
    copies, members = service.scoreboard.copies(), service.roster.members()
    return _page(request, "organiser", queue=queue, standings=standings, copies=copies, members=members)


def refusal_page(request: Request, code: int, message: str) -> Response:
    name = "sign_in" if code == 401 else "refusal"
    try:
        return _page(request, name, code, complaint=message)
    except InputError:
        # A page needs the store, which may be what failed.
        return Response(message, code, media_type="text/plain")


def _pages(request: Request) -> Pages:
    pages: Pages = request.app.state.pages
    return pages


def _page(request: Request, name: str, code: int = 200, **values: object) -> Response:
    shared = {"page": name, "address": str(request.base_url).rstrip("/"), "form_key": _form_key(request)}
    return HTMLResponse(_pages(request).render(name, _viewer(request), **shared, **values), code)


def _viewer(request: Request) -> Member | None:
    with contextlib.suppress(Refusal):
        return _member(request)
    return None


def _member(request: Request) -> Member:
    if not (token := request.cookies.get(COOKIE)):
        raise Refusal(Reason.TOKEN, "That page is for those who are signed in.")
    return service_of(request).roster.member(token)


def _form_key(request: Request) -> str:
    """Gives a key that only a page served to this cookie can know."""
    return hmac.new(request.cookies.get(COOKIE, "").encode(), b"form", "sha256").hexdigest()


def _refuse_other_sites(request: Request) -> None:
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    # Browsers send Sec-Fetch-Site only over TLS and to loopback.
    is_ours = (
        site == "same-origin" if site else origin is None or origin.partition("://")[2] == request.url.netloc
    )
    if not is_ours:
        raise Refusal(Reason.FORBIDDEN, "That form came from another site, and was ignored.")


@contextlib.asynccontextmanager
async def _form(request: Request) -> AsyncIterator[tuple[Member, FormData]]:
    _refuse_other_sites(request)
    member = _member(request)
    async with request.form(max_files=1) as form:
        if not hmac.compare_digest(
            str(form.get("key")).encode(errors="replace"), _form_key(request).encode()
        ):
            raise Refusal(Reason.FORBIDDEN, "That form is not from this sign-in. Load its page again.")
        yield member, form
