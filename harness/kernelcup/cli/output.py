"""Where a command's results go."""

import contextlib
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from kernelcup.formats.text import INPUTS
from kernelcup.model.errors import InputError
from kernelcup.model.profile import Profile
from kernelcup.model.run import Mode, Run
from kernelcup.report.runs import show_run
from kernelcup.report.terminal import Terminal

STANDARD_OUTPUT = Path("-")
SQLITE_HEADER = b"SQLite format 3\0"


class Output:
    """With `--json -`, standard output holds the JSON alone, and what people read goes to standard error."""

    def __init__(
        self, json_path: Path | None, *other_paths: Path | None, inputs: Sequence[Path] = ()
    ) -> None:
        """Looks at every path now, so that a mistyped one does not come to light after an hour's work."""
        self.json_path = json_path
        self.terminal = Terminal(stderr=STANDARD_OUTPUT in (json_path, *other_paths))
        paths = [path for path in (json_path, *other_paths) if path]
        if len(set(paths)) < len(paths):
            raise InputError("Two outputs cannot go to the same place.")
        for path in inputs:
            INPUTS.add(path)
        for path in paths:
            _check(path)

    def json(self, value: object) -> None:
        if self.json_path:
            write(self.json_path, msgspec.json.format(msgspec.json.encode(value)).decode() + "\n")

    def present(self, run: Run, trace: Path | None) -> None:
        show_run(self.terminal, run)
        self.json(run)
        if run.mode is Mode.PROFILE and run.profile:
            trace = trace or Path(
                re.sub(r"[^\w.]+", "-", f"{run.task}-{Path(run.name).stem}") + ".trace.json"
            )
            write(trace, json.dumps(_perfetto_trace(run.profile, run.environment.device)))
            self.terminal.line(f"Wrote {trace}, which Perfetto opens.")
        elif run.mode is Mode.PROFILE and not run.verdict.exit_code:
            self.terminal.line(
                "There is no profile, since it needs a timed call and, on a GPU, CUPTI.", "yellow"
            )


def _perfetto_trace(profile: Profile, device: str) -> dict[str, Any]:
    def named(kind: str, name: str, stream: int = 0) -> dict[str, Any]:
        return {"ph": "M", "name": f"{kind}_name", "pid": 1, "tid": stream, "args": {"name": name}}

    streams = sorted({activity.stream for activity in profile.activities})
    events = [named("process", device), *(named("thread", f"stream {stream}", stream) for stream in streams)]
    for activity in profile.activities:
        times_us = {"ts": activity.start_ns / 1000, "dur": (activity.end_ns - activity.start_ns) / 1000}
        events.append({"ph": "X", "name": activity.name, "pid": 1, "tid": activity.stream, **times_us})
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def made_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder {path} cannot be made: {error.strerror}.") from None
    return path


def write(path: Path, content: str) -> None:
    with writing(path) as stream:
        stream.write(content.encode())


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    _check(path)
    try:
        with _opened(path) as stream:
            yield stream
            stream.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """A file is replaced only once its successor is whole."""
    if path == STANDARD_OUTPUT:
        yield sys.stdout.buffer
    elif path.exists() and not path.is_file():
        with path.open("wb") as stream:
            yield stream
    else:
        target = path.resolve()
        draft = target.with_name(f".kernelcup-{secrets.token_hex(8)}")
        try:
            with draft.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            # A sweep reads further tasks while it writes.
            _check(path)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _check(path: Path) -> None:
    if path == STANDARD_OUTPUT:
        return
    if path.is_dir():
        raise InputError(f"{path} cannot be written: it is a folder.")
    if path.is_file() and path.resolve() in INPUTS.paths:
        raise InputError(f"{path} is an input, and was not overwritten.")
    if path.name.endswith(("-wal", "-shm")) and Path(str(path)[:-4]).is_file():
        raise InputError(f"{path} is part of a database, and was not overwritten.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file():
            with path.open("r+b") as stream:
                if stream.read(len(SQLITE_HEADER)) == SQLITE_HEADER:
                    raise InputError(f"{path} is a database, and was not overwritten.")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
