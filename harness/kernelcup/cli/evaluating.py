"""What `serve --evaluate` does."""

import contextlib
import ipaddress
from pathlib import Path

from kernelcup.api import Judge
from kernelcup.cli.invocation import Invocation
from kernelcup.model.errors import InputError
from kernelcup.model.options import Limits
from kernelcup.protocol.http import TOKEN_VARIABLE, own_token
from kernelcup.report.terminal import Terminal
from kernelcup.results.database import files_of
from kernelcup.server import hosting
from kernelcup.server.evaluate.app import make_app
from kernelcup.server.evaluate.evaluations import Evaluations
from kernelcup.server.evaluate.queue import Queue

SHORTEST_TOKEN = 16


def serve_evaluations(call: Invocation, host: str, port: int, places: int, limits: Limits) -> None:
    token, answers_path = own_token(), Path(f"{call.store_path}.answers")
    if not _is_loopback(host) and len(token) < SHORTEST_TOKEN:
        raise InputError(
            f"Whoever can reach this server can run code on it, so on '{host}' it needs a token. "
            f"Set ${TOKEN_VARIABLE} to {SHORTEST_TOKEN} or more random characters, here and for its callers."
        )
    with contextlib.suppress(OSError):
        answers_path.parent.mkdir(parents=True, exist_ok=True)
    with (
        hosting.listen(host, port) as listener,
        Judge(device=call.device, scheduler=call.scheduler, private=files_of(answers_path)) as judge,
        contextlib.closing(Evaluations(Queue(judge, limits, places), answers_path)) as evaluations,
        hosting.sole_server(answers_path),
    ):
        app, terminal = make_app(evaluations, token), Terminal()
        terminal.line(f"Evaluating at {hosting.address_of(listener)}", "bold")
        callers = "Callers need the token." if token else "Any program on this machine may call."
        terminal.line(f"On {' and '.join(judge.capacity.devices)}. {callers} Ctrl-C stops it.")
        hosting.run_app(app, listener)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
