"""Runs that another store exported, or that `--json` wrote."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from kernelcup.formats.json_files import convert, read_records, refuse_surrogates
from kernelcup.model.errors import InputError
from kernelcup.model.run import RUN_FORMAT, Mode, Run, Verdict
from kernelcup.model.submission import moment

Additions = TypeVar("Additions")

# A sweep's `--json` is one value, however many runs it holds.
NO_LIMIT = -1


def read_runs(
    path: Path, migrate: Callable[[Any], Any], additions: type[Additions]
) -> Iterator[tuple[Run, Additions]]:
    """Gives each run, and the keys that an export has added to it."""
    for record, origin in read_records(path, document_limit_bytes=NO_LIMIT):
        results = record.get("results") if isinstance(record, dict) else None
        for item in results if isinstance(results, list) else [record]:
            run = _read_run(migrate(item) if isinstance(item, dict) else item, origin)
            yield run, convert(item, additions, origin)


def _read_run(record: Any, origin: str) -> Run:
    version = record.get("format") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{origin} is not a run: it has no `format`.")
    if version > RUN_FORMAT:
        raise InputError(f"{origin} is from a newer kernelcup (format {version}). Upgrade to import it.")
    refuse_surrogates(record, origin)
    run = convert(record, Run, origin)
    if flaw := _flaw(run):
        raise InputError(f"{origin}: {flaw}.")
    return run


def _flaw(run: Run) -> str | None:
    if not all(re.fullmatch(r"[0-9a-f]{16}", name) for name in (run.id, run.submission)):
        return "the id is not 16 hexadecimal digits"
    for key in ("created", "received"):
        try:
            moment(getattr(run, key))
        except (ValueError, OverflowError):
            return f"`{key}` is not a date"
    times_us = [run.score_us, *(case.time_us for case in run.benchmarks)]
    if not all(time_us is None or 0 < time_us < math.inf for time_us in times_us):
        return "a time is not a positive number"
    if (run.ranked or run.score_us) and (run.verdict is not Verdict.ACCEPTED or None in times_us):
        return "a run with a score or a rank must be accepted and timed"
    if run.ranked and (run.mode is not Mode.LEADERBOARD or run.altered):
        return "a ranked run must be an unaltered one in leaderboard mode"
    return None
