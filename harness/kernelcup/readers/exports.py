"""Runs that another store exported, or that `--json` wrote."""

import math
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from kernelcup.model.errors import InputError
from kernelcup.model.run import RUN_FORMAT, Run, Verdict, Withdrawal
from kernelcup.readers.documents import convert, read_json, read_json_lines, read_lines


def read_runs(path: Path) -> Iterator[tuple[Run, Withdrawal | None]]:
    is_one_document = path.is_file() and next(read_lines(path), (0, ""))[1] in ("{", '{"results": [')
    records = [(read_json(path, dict[str, Any]), str(path))] if is_one_document else read_json_lines(path)
    for record, origin in records:
        results = record.get("results") if isinstance(record, dict) else None
        for item in results if isinstance(results, list) else [record]:
            yield _read_run(item, origin)


def _read_run(record: Any, origin: str) -> tuple[Run, Withdrawal | None]:
    version = record.get("format") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{origin} is not a run: it has no `format`.")
    if version > RUN_FORMAT:
        raise InputError(f"{origin} is from a newer kernelcup (format {version}). Upgrade to import it.")
    run = convert(record, Run, origin)
    if flaw := _flaw(run):
        raise InputError(f"{origin}: {flaw}.")
    withdrawn = record.get("withdrawn")
    return run, convert(withdrawn, Withdrawal, origin) if withdrawn else None


def _flaw(run: Run) -> str | None:
    if not re.fullmatch(r"[0-9a-f]{16}", run.id):
        return "the id is not 16 hexadecimal digits"
    try:
        datetime.fromisoformat(run.created)
    except ValueError:
        return "`created` is not a date"
    times_us = [run.score_us, *(case.time_us for case in run.benchmarks)]
    if not all(time_us is None or 0 < time_us < math.inf for time_us in times_us):
        return "a time is not a positive number"
    if run.ranked and (run.verdict is not Verdict.ACCEPTED or None in times_us):
        return "a ranked run must be accepted and timed"
    return None
