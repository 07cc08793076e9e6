"""Having one entry judged by a server."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kernelcup.cli.invocation import Invocation, invoked, typed_command
from kernelcup.contest.messages import Status, Upload
from kernelcup.formats.entries import read_entry
from kernelcup.formats.uploads import checked_entry
from kernelcup.model.options import Choices, Limits
from kernelcup.model.run import Mode
from kernelcup.report import text
from kernelcup.report.runs import placing
from kernelcup.report.terminal import STAGES, Terminal, progress_bar

SENT = {"server", "task", "sub", "trace", "json_path", *Choices.__struct_fields__}
SERVERS_OWN = {"author", "collections", "device", "store_path", *Limits.__struct_fields__}


def judge_remotely(typed: list[click.Parameter], given: dict[str, Any]) -> None:
    asides = Terminal(stderr=True)
    for flag in (flag for flag in typed if flag.name not in SENT):
        if flag.name not in SERVERS_OWN:
            raise click.UsageError(f"A server does not offer {flag.opts[0]}.")
        asides.line(f"{flag.opts[0]} is ignored: the server and the token decide that.", "yellow")
    _judge(asides=asides, **{name: value for name, value in given.items() if name in SENT})


@invoked
def _judge(call: Invocation, asides: Terminal, task: str | None, sub: Path, trace: Path | None) -> None:
    output, options = call.output(trace, inputs=[sub]), call.options(typed_command())
    upload = Upload(entry=checked_entry(read_entry(sub)), task=task, choices=options.choices)
    status = (server := call.connect()).submit(upload)
    place = f", and is number {status.place} in the queue" if status.place else ""
    asides.line(f"Submission {status.number} was received{place}.", "dim")
    try:
        with progress_bar("Queued") as show:
            stored = server.wait(status, lambda status: _show_status(show, status))
    except KeyboardInterrupt:
        asides.line("The server will still judge it: `history --server URL` will list its run.")
        raise
    output.present(run := stored.run, trace)
    if run.mode is Mode.LEADERBOARD:
        public = server.boards(run.task)
        place = placing(run, run.author, public.boards, public.phase, stored.excluded)
        output.terminal.line(f"Saved as {run.id[: text.SHORT_ID]}. {place}")
    sys.exit(run.verdict.exit_code)


def _show_status(show: Callable[[str, int, int | None], None], status: Status | None) -> None:
    if status is None:
        show("Waiting for the server to come back", 0, None)
    elif at := status.progress:
        show(f"{STAGES[at.stage]} {at.detail}", at.done, at.total or None)
    elif status.place:
        show(f"Number {status.place} in the queue", 0, None)
