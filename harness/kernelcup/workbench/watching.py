"""What --watch does: it judges an entry again at each save."""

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
from kernelcup.model.run import Mode, Run
from kernelcup.report.comparisons import show_change
from kernelcup.report.terminal import Terminal, judging_progress
from kernelcup.results.compare import compare_runs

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
    judge: Judge, path: Path, entry: Entry, options: Options, terminal: Terminal, show: Callable[[Run], None]
) -> NoReturn:
    if options.mode is Mode.LEADERBOARD:
        options = replace(options, mode=Mode.BENCHMARK)
    saves = Saves(path, entry)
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
