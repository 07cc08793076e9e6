"""What all routes share: reading a request within limits, and answering it."""

import hashlib
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar, cast

import anyio
import msgspec
from fastapi import Request, Response
from starlette.datastructures import FormData, Headers, MutableHeaders, UploadFile
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelcup.contest.messages import Status, Upload
from kernelcup.contest.roster import Member
from kernelcup.contest.service import Service
from kernelcup.formats.uploads import MAX_UPLOAD_BYTES, read_upload
from kernelcup.model.entry import Entry, digest_of
from kernelcup.model.errors import InputError, suggestion
from kernelcup.model.options import Choices
from kernelcup.model.run import Mode
from kernelcup.model.submission import new_id, now

Body = TypeVar("Body")

NAMED_FILES = 20
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# FastAPI's page starts by an inline script and has inline icons. It shows nothing that a user has sent.
DOCS_HEADERS = HEADERS | {
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' data:; frame-ancestors 'none'"
}

# Uploads take turns at the store anyway, and must not use up the threads that answer everyone else.
_UPLOADS = anyio.CapacityLimiter(4)


class Safeguards:
    """Bounds every request's body, and gives every answer the headers that keep a browser safe."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = 0

        async def receive_bounded() -> Message:
            nonlocal received_bytes
            _check_size(int(Headers(scope=scope).get("content-length", 0)))
            message = await receive()
            _check_size(received_bytes := received_bytes + len(message.get("body", b"")))
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(DOCS_HEADERS if scope["path"] == "/docs" else HEADERS)
            await send(message)

        # Monitors ask with HEAD, which FastAPI does not route. The web server drops the body.
        if scope.get("method") == "HEAD":
            scope = {**scope, "method": "GET"}
        await self._app(scope, receive_bounded, send_with_headers)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def as_json(value: object, code: int = 200) -> Response:
    content = value if isinstance(value, bytes) else msgspec.json.encode(value)
    return Response(content, code, media_type="application/json")


def decoded(body: bytes, kind: type[Body], encoding: ModuleType = msgspec.json, strict: bool = True) -> Body:
    try:
        return cast(Body, encoding.decode(body, type=kind, strict=strict))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"The request cannot be read: {error}.") from None


def token_holder(request: Request) -> Member | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return service_of(request).roster.member(token) if scheme.lower() == "bearer" else None


async def in_turn(submit: Callable[[str], Status]) -> Status:
    """Call this once a request has arrived whole. `submit` gets that time, however busy the server is."""
    return await anyio.to_thread.run_sync(submit, now(), limiter=_UPLOADS)


async def submit_file(
    request: Request,
    member: Member,
    form: FormData,
    task_for: Callable[[Entry], str | None],
    mode: str,
    once: str | None = None,
) -> Status:
    """Requests with the same value of `once` and the same file and mode make a single submission."""
    if not isinstance(file := form.get("file"), UploadFile) or not file.filename:
        raise InputError("Send the entry as the form's part `file`.")
    if (word := mode.lower()) not in list(Mode):
        raise InputError(f"There is no mode '{mode[:20]}'.{suggestion(word[:20], list(Mode))}")
    name, content = file.filename, await file.read()
    digest = digest_of([once or new_id(), name, word, hashlib.sha256(content).hexdigest()])

    def submit(received: str) -> Status:
        left_out: list[str] = []
        try:
            entry = read_upload(name, content, left_out.append)
        except InputError as error:
            names = ", ".join(_abridged(left_out))
            raise (InputError(f"{error} Left out: {names}.") if left_out else error) from None
        upload = Upload(entry=entry, task=task_for(entry), choices=Choices(mode=Mode(word)))
        return service_of(request).submit(member, upload, received, digest[:16], _abridged(left_out))

    return await in_turn(submit)


def _abridged(names: list[str]) -> list[str]:
    more = len(names) - NAMED_FILES
    return [*names[:NAMED_FILES], f"and {more} more"] if more > 0 else names


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_UPLOAD_BYTES:
        raise HTTPException(413, f"The upload is over the limit of {MAX_UPLOAD_BYTES >> 20} MiB.")
