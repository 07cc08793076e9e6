"""Runs the app on a socket, until it is told to stop."""

import contextlib
import gc
import signal
import socket
import sys
from pathlib import Path

import filelock
import uvicorn
from starlette.types import ASGIApp

from kernelcup.contest.service import Service
from kernelcup.model.errors import InputError
from kernelcup.server.app import make_app
from kernelcup.server.pages import warm_up

BACKLOG = 2048
# Longer than the usual proxies keep an idle connection, which they would otherwise find closed.
KEEP_ALIVE_S = 130
LAST_REQUESTS_S = 3
SWITCH_INTERVAL_S = 0.0005


def sole_server(store_path: Path) -> contextlib.AbstractContextManager[object]:
    """Refuses a second server on one store, since both would judge the whole queue."""
    try:
        return filelock.FileLock(f"{store_path.resolve()}.serving").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another server is using {store_path}.") from None


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        raise InputError(f"The server cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(service: Service, listener: socket.socket) -> None:
    app = make_app(service)
    warm_up()
    service.dispatcher.start()
    with contextlib.closing(service.dispatcher):
        run_app(app, listener)


def run_app(app: ASGIApp, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=LAST_REQUESTS_S,
    )
    # uvicorn passes the signal on once it has stopped, and there is still a judge to close.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # A thread lets go of the interpreter at each SQL statement, and would wait 5 ms to get it back.
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    # What is in memory by now stays, and need not be searched for garbage while clients wait.
    gc.freeze()
    uvicorn.Server(config).run([listener])
