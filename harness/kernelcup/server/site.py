"""The routes that a browser uses."""

import secrets
from collections.abc import Callable
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from msgspec.structs import asdict

from kernelcup.contest.roster import SESSION_LENGTH
from kernelcup.contest.rules import Reason, Refusal
from kernelcup.contest.service import require_organiser
from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.report.runs import placing
from kernelcup.results.counting import Change
from kernelcup.server.exchanges import service_of, submit_file
from kernelcup.server.pages import LISTED_SUBMISSIONS, colouring, drawn_boards, drawn_standings, render
from kernelcup.server.routes import Position
from kernelcup.server.sessions import COOKIE, member_of, own_page, refuse_other_sites, signed_form, viewer_of

PageNumber = Annotated[int, Query(ge=1, le=1 << 30)]
Words = Annotated[str, Query(max_length=200)]

SEE_OTHER = 303

router = APIRouter(include_in_schema=False)


@router.get("/")
async def home(request: Request, page: PageNumber = 1) -> Response:
    service = service_of(request)
    # The page shows only what a stranger may see, since the projector's browser may be an organiser's.
    results, statements = service.scoreboard.results(), service.statements(None)
    standings = drawn_standings(results, page)
    return render(request, "home", standings=standings, statements=statements, leaders=results.scoring)


@router.get("/tasks/{name:path}")
async def task(request: Request, name: str, page: PageNumber = 1, live: bool = False) -> Response:
    service, viewer = service_of(request), viewer_of(request)
    if live:
        require_organiser(member_of(request))
    statement, scoreboard = service.statement(viewer, name), service.scoreboard
    has_links = service.shows_sources() or bool(viewer and viewer.team.is_organiser)
    boards = drawn_boards(scoreboard, scoreboard.results(live), statement.name, page, has_links, live)
    return render(request, "task", statement=statement, drawn_boards=boards, live=live)


@router.get("/starters/{name:path}")
def starter(request: Request, name: str) -> Response:
    statement = service_of(request).statement(viewer_of(request), name)
    if statement.starter is None or len(statement.starter.files) != 1:
        raise Refusal(Reason.NOT_FOUND, f"{statement.name} has no starter of one file.")
    (source,) = statement.starter.files.values()
    saved_as = {"Content-Disposition": 'attachment; filename="submission.py"'}
    return Response(source, media_type="text/plain", headers=saved_as)


@router.get("/sign-in")
def sign_in_form(request: Request, back: str = "") -> Response:
    return render(request, "sign_in", complaint=None, back=own_page(back))


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    refuse_other_sites(request)
    async with request.form(max_files=0) as form:
        token, back = str(form.get("token", "")), own_page(form.get("back"))
    try:
        member, key = await run_in_threadpool(service_of(request).roster.sign_in, token)
    except Refusal as refusal:
        return render(request, "sign_in", refusal.reason, complaint=str(refusal), back=back)
    landing = "/organiser" if member.team.is_organiser else "/submissions"
    response = RedirectResponse(back or landing, SEE_OTHER)
    seconds, is_secure = int(SESSION_LENGTH.total_seconds()), request.url.scheme == "https"
    response.set_cookie(COOKIE, key, seconds, secure=is_secure, httponly=True, samesite="lax")
    return response


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    async with signed_form(request):
        await run_in_threadpool(service_of(request).roster.sign_out, request.cookies[COOKIE])
    response = RedirectResponse("/", SEE_OTHER)
    response.delete_cookie(COOKIE)
    return response


@router.get("/submissions")
def submissions(request: Request, task: str = "", before: Position = 0, words: Words = "") -> Response:
    service, member = service_of(request), member_of(request)
    finalists = service.scoreboard.finalists().values() if service.contest.file else ()
    return render(
        request,
        "submissions",
        closed=_refusal_by(lambda: service.check_open(member)),
        limits={kind: service.reached_limit(member, kind == "ranked") for kind in ("ranked", "unranked")},
        statements=service.statements(member),
        asked_task=task,
        last_task=next((status.task for status in service.statuses(member, None, 1)), ""),
        once=secrets.token_hex(16),
        statuses=service.statuses(member, None, LISTED_SUBMISSIONS + 1, before, words),
        finalists=[run for run in finalists if run.author == member.team.name],
        chosen=service.store.chosen(),
        void_choices=service.void_choices(member),
        final_runs=[run for run in service.scoreboard.final_runs() if service.is_own(member, run)],
    )


@router.post("/submissions")
async def send(request: Request) -> Response:
    def task_for(entry: Entry) -> str | None:
        """The file's own task goes before one that the form has only remembered."""
        named = service_of(request).contest.find(entry.task_hint or "")
        if named and selected not in ("", named.name, form.get("remembered")):
            raise InputError(
                f"{entry.name} says that it is for {named.name}, and the form says {selected[:100]}. "
                "Nothing was sent. Select its task, or change its `#!POPCORN leaderboard` line."
            )
        return named.name if named else selected or None

    async with signed_form(request) as (member, form):
        selected = str(form.get("task", ""))
        once = f"{member.team.key} {form['once']} {selected}" if "once" in form else None
        status = await submit_file(request, member, form, task_for, str(form.get("mode", "")), once)
    return RedirectResponse(f"/submissions/{status.number}", SEE_OTHER)


@router.get("/submissions/{number}")
async def submission(request: Request, number: int) -> Response:
    status = service_of(request).status(member_of(request), number)
    if status.run:
        return RedirectResponse(f"/runs/{status.run}", SEE_OTHER)
    return render(request, "waiting", status=status)


@router.get("/runs/{run_id}")
async def run(request: Request, run_id: str) -> Response:
    service, viewer = service_of(request), viewer_of(request)
    stored, scoreboard = service.record(viewer, run_id), service.scoreboard
    run, final = stored.run, scoreboard.counting.final
    is_final = bool(final and any(other.id == run.id for other in final.runs))
    is_own = viewer is not None and service.is_own(viewer, run)
    sees_all = is_own or bool(viewer and viewer.team.is_organiser)
    results = scoreboard.results(live=bool(final) and not is_final)
    latest = service.latest_judgements([run.submission]) if sees_all and not is_final else {}
    team = scoreboard.team_name(run.author)
    with colouring() as in_colour:
        return render(
            request,
            "run",
            **asdict(stored),
            placing=placing(run, team, results.boards, results.phase, stored.excluded),
            latest=latest.get(run.submission),
            is_own=is_own,
            is_final=is_final,
            is_chosen=sees_all and run.submission in service.store.chosen(),
            is_finalist=sees_all and run.submission in scoreboard.finalists(),
            in_colour=in_colour,
        )


@router.post("/runs/{run_id}")
async def change_run(request: Request, run_id: str, action: Change) -> Response:
    async with signed_form(request) as (member, form):
        reason = str(form.get("reason", ""))
        await run_in_threadpool(service_of(request).change, member, run_id, action, reason)
    return RedirectResponse(f"/runs/{quote(run_id)}", SEE_OTHER)


@router.get("/organiser")
def organiser(request: Request, page: PageNumber = 1, before: Position = 0, words: Words = "") -> Response:
    service, member = service_of(request), member_of(request)
    queue, scoreboard = service.queue(member), service.scoreboard
    return render(
        request,
        "organiser",
        queue=queue,
        statuses=service.all_statuses(member, LISTED_SUBMISSIONS + 1, before, words),
        final=drawn_standings(scoreboard.results(), page) if scoreboard.counting.final else None,
        standings=drawn_standings(scoreboard.results(live=True), page),
        unjudged=scoreboard.counting.unjudged(),
        copies=scoreboard.copies(service.contest.given_digests),
        members=service.roster.members(),
    )


def refusal_page(request: Request, code: int, message: str) -> Response:
    try:
        if code == Reason.TOKEN and request.cookies.get(COOKIE):
            message = _refusal_by(lambda: member_of(request)) or message
        return render(request, "sign_in" if code == Reason.TOKEN else "refusal", code, complaint=message)
    except InputError:
        # A page needs the store, which may be what failed.
        return Response(message, code, media_type="text/plain")


def _refusal_by(check: Callable[[], object]) -> str | None:
    try:
        check()
    except Refusal as refusal:
        return str(refusal)
    return None
