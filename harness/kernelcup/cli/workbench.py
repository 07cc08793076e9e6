"""Working on one entry: --watch judges it at each save, and --debug and --wrap run it under a tool."""

import functools
import sys
import time
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from kernelcup.api import Judge
from kernelcup.formats.entries import read_entry
from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.model.options import Options
from kernelcup.model.run import Mode, Run, Verdict
from kernelcup.model.task import Task
from kernelcup.report.comparisons import show_change
from kernelcup.report.terminal import STAGES, Terminal, judging_progress, verdict_style
from kernelcup.results.compare import compare_runs
from kernelcup.runner.devices import find_devices
from kernelcup.workbench.foreground import run_in_foreground
from kernelcup.workbench.tools import read_wrapper

LOOK_S = 0.1
# A large library takes long to read, and the entry's timing needs a quiet machine.
REST_PER_READING = 10


class Saves:
    """Notices a save by reading the entry again, which suits every form of entry, editor and file system."""

    def __init__(self, path: Path, entry: Entry) -> None:
        self.latest: Entry | str = entry
        """The entry as it was last saved, or why it cannot be read."""
        self.rest_s = LOOK_S
        self._path = path
        self._seen: Entry | str = entry

    def look(self) -> bool:
        """Tells whether there is a new save. It must read the same twice, as an editor may be writing."""
        started, before = time.monotonic(), self._seen
        try:
            self._seen = read_entry(self._path)
        except InputError as error:
            self._seen = str(error)
        self.rest_s = max(LOOK_S, REST_PER_READING * (time.monotonic() - started))
        if is_new := self._seen == before != self.latest:
            self.latest = self._seen
        return is_new


def watch_entry(
    judge: Judge, saves: Saves, options: Options, terminal: Terminal, show: Callable[[Run], None]
) -> NoReturn:
    if options.mode is Mode.LEADERBOARD:
        options = replace(options, mode=Mode.BENCHMARK)
    timed: Run | None = None
    while True:
        if isinstance(saves.latest, str):
            terminal.line(saves.latest, "bold red")
        elif run := _judge_unless_saved_again(judge, saves.latest, options, saves):
            show(run)
            if run.score_us:
                if timed:
                    show_change(terminal, compare_runs(timed, run), "Since the last time, ")
                timed = run
        else:
            continue
        terminal.line("Waiting for the next save. Ctrl-C ends it.", "dim")
        while not saves.look():
            time.sleep(saves.rest_s)
        terminal.line()


def _judge_unless_saved_again(judge: Judge, entry: Entry, options: Options, saves: Saves) -> Run | None:
    with judging_progress() as on_progress:
        future = judge.submit(entry, options, on_progress=on_progress)
        while not wait([future], saves.rest_s).done:
            if saves.look():
                future.cancel()
                return None
        return future.result()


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
