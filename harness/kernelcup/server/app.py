"""Puts the routes together, and turns errors into answers."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kernelcup.contest.rules import Refusal
from kernelcup.contest.service import Service
from kernelcup.model import VERSION
from kernelcup.model.errors import InputError
from kernelcup.results.database import StoreUnusable
from kernelcup.server import popcorn, routes, site
from kernelcup.server.exchanges import Safeguards, as_json

INSUFFICIENT_STORAGE = 507


def make_app(service: Service) -> FastAPI:
    # This serves the scripts of FastAPI's /docs page, which would otherwise come from another site.
    app = FastAPIOffline(title="kernelcup", version=VERSION, description=routes.DESCRIPTION, redoc_url=None)
    app.mount(
        "/assets", StaticFiles(packages=[("kernelcup.server", "static"), ("kernelcup.report", "static")])
    )
    app.state.service = service
    app.add_middleware(Safeguards)
    # The routes of popcorn-cli come last, since one of them takes any path of three parts.
    for router in (routes.router, site.router, popcorn.router):
        app.include_router(router)
    routes.describe_types(app.openapi())
    for kind in (InputError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    return app


def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case Refusal():
            code, message = int(error.reason), str(error)
        case StoreUnusable():
            code = INSUFFICIENT_STORAGE
            message = (
                f"The server cannot use its disk ({error.reason}), and kept nothing. Tell the organiser."
            )
        case HTTPException(status_code=404 | 405):
            code, message = 404, f"There is nothing at {request.method} {request.url.path}."
        case HTTPException():
            code, message = error.status_code, error.detail
        case RequestValidationError():
            code, message = 400, "; ".join(f"`{flaw['loc'][-1]}`: {flaw['msg']}" for flaw in error.errors())
        case _:
            code, message = 400, str(error)
    if "text/html" in request.headers.get("accept", ""):
        return site.refusal_page(request, code, message)
    return as_json({"detail": message.encode(errors="replace").decode()}, code)
