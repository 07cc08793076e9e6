"""Having one entry judged by a server."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kernelcup.cli.arguments import connect, make_options, typed_command
from kernelcup.cli.output import Output
from kernelcup.cli.verdicts import present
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
    _judge(asides, **{name: value for name, value in given.items() if name in SENT})


def _judge(
    asides: Terminal,
    server: str,
    task: str | None,
    sub: Path,
    trace: Path | None,
    json_path: Path | None,
    **given: Any,
) -> None:
    output, options = Output(json_path, trace, inputs=[sub]), make_options(command=typed_command(), **given)
    upload = Upload(entry=checked_entry(read_entry(sub)), task=task, choices=options.choices)
    with connect(server) as remote:
        status = remote.submit(upload)
        asides.line(f"Submission {status.number} was received{_place(status)}.", "dim")
        try:
            with progress_bar("Queued") as show:
                stored = remote.wait(status, lambda status: _show_status(show, status))
        except KeyboardInterrupt:
            asides.line("The server will still judge it: `history --server URL` will list its run.")
            raise
        present(output, run := stored.run, trace)
        if run.mode is Mode.LEADERBOARD:
            public = remote.boards(run.task)
            place = placing(run, run.author, public.boards, public.phase, stored.excluded)
            output.terminal.line(f"Saved as {run.id[: text.SHORT_ID]}. {place}")
    sys.exit(run.verdict.exit_code)


def _place(status: Status) -> str:
    return f", and is number {status.place} in the queue" if status.place else ""


def _show_status(show: Callable[[str, int, int | None], None], status: Status | None) -> None:
    if status is None:
        show("Waiting for the server to come back", 0, None)
    elif at := status.progress:
        show(f"{STAGES[at.stage]} {at.detail}", at.done, at.total or None)
    elif status.place:
        show(f"Number {status.place} in the queue", 0, None)
