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
from kernelcup.contest.rules import Phase
from kernelcup.formats.entries import read_entry
from kernelcup.formats.uploads import checked_entry
from kernelcup.model.options import Choices, Limits
from kernelcup.model.run import Mode
from kernelcup.report import text
from kernelcup.report.contests import PHASE_NOTES
from kernelcup.report.runs import show_standing
from kernelcup.report.terminal import STAGES, Terminal, progress_bar
from kernelcup.results.ranking import board_for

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
                run = remote.wait(status, lambda status: _show_status(show, status)).run
        except KeyboardInterrupt:
            asides.line("The server will still judge it: `history --server URL` will list its run.")
            raise
        present(output, run, trace)
        if run.mode is Mode.LEADERBOARD:
            public = remote.boards(run.task)
            if run.ranked and public.phase is Phase.FROZEN:
                output.terminal.line(f"Saved as {run.id[: text.SHORT_ID]}. {PHASE_NOTES[public.phase]}")
            else:
                show_standing(output.terminal, run, board_for(run, public.boards))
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
