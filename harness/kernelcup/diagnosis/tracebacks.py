"""Reads an exception from an entry or a task: what it was, and where it arose."""

import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from kernelcup.model.run import Location

MAX_FRAMES = 12

_OUT_OF_MEMORY = re.compile(r"CUDA (error: )?out of memory|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED")


def causes(
    error: BaseException, is_report: Callable[[BaseException], bool] = lambda error: False
) -> Iterator[BaseException]:
    """The error, then whatever it was raised from. A report also counts as raised from its context."""
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or (cause.__context__ if is_report(cause) else None)


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(cause, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(cause))
        for cause in causes(error)
    )


def own_traceback(error: BaseException, folder: Path) -> str:
    """The error with only the frames that lie in the folder, named relative to it."""
    frames = _frames_in(error, folder)[-MAX_FRAMES:]
    heading = ["Traceback (most recent call last):\n"] if frames else []
    lines = [*heading, *traceback.StackSummary.from_list(frames).format()]
    lines += traceback.format_exception_only(error)
    *_, root = causes(error)
    if root is not error and str(root) not in str(error):
        lines += ["caused by ", *traceback.format_exception_only(root)]
    return "".join(lines).replace(f"{folder}/", "").rstrip()


def headline_of(error: BaseException) -> str:
    *_, root = causes(error)
    return f"{type(root).__name__}: {str(root).strip()}".partition("\n")[0].removesuffix(": ")


def location_of(error: BaseException, folder: Path) -> Location | None:
    """The innermost line of the folder's own code."""
    places = [(frame.filename, frame.lineno) for frame in _frames_in(error, folder)]
    if isinstance(error, SyntaxError) and (error.filename or "").startswith(f"{folder}/"):
        places.append((str(error.filename), error.lineno))
    return Location(places[-1][0].removeprefix(f"{folder}/"), places[-1][1] or 1) if places else None


def _frames_in(error: BaseException, folder: Path) -> list[traceback.FrameSummary]:
    frames = [frame for cause in causes(error) for frame in traceback.extract_tb(cause.__traceback__)]
    return [frame for frame in frames if frame.filename.startswith(f"{folder}/")]
