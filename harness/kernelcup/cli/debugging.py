"""--debug and --wrap."""

import functools
import sys
from typing import NoReturn

from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.model.options import Options
from kernelcup.model.run import Verdict
from kernelcup.model.task import Task
from kernelcup.report.terminal import STAGES, Terminal, verdict_style
from kernelcup.runner.devices import find_devices
from kernelcup.workbench.foreground import run_in_foreground
from kernelcup.workbench.tools import read_wrapper


def debug_entry(task: Task, entry: Entry, options: Options, device: str, wrap: str | None) -> NoReturn:
    if options.require_sandbox:
        raise InputError("--debug and --wrap run the entry unsandboxed, which --require-sandbox forbids.")
    wrapper = None if wrap is None else read_wrapper(wrap)
    # Standard output is the tool's, for `ncu --csv > FILE`.
    terminal, chosen = Terminal(stderr=True), find_devices(device)[0]
    terminal.line(f"{entry.name} on {task.name}, {chosen.name}", "bold")
    terminal.line(
        "It runs unsandboxed, with your rights and no limits. Nothing is timed or ranked.", "yellow"
    )
    say_waiting = functools.cache(lambda: terminal.line(STAGES["waiting"], "dim"))
    cases, finished, status = run_in_foreground(
        task,
        entry,
        options.choices,
        wrapper,
        chosen,
        lambda at: say_waiting() if at.stage == "waiting" else None,
    )
    for case in cases[: sum(len(result.tests + result.benchmarks) for result in finished.results)]:
        terminal.line(f"Passed {case}.")
    verdict = finished.failure.verdict if finished.failure else Verdict.ACCEPTED
    if finished.failure:
        terminal.line(verdict, verdict_style(verdict))
        terminal.block(str(finished.failure))
    elif wrapper and status:
        terminal.line(f"But {wrapper.command[0]} ended with status {status}.", "bold red")
    sys.exit(verdict.exit_code or int(bool(status)))
