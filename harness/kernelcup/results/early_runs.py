"""Migrates the runs of release 0.1, in a store or in an export.

No other code knows how they differ. The store only reads the two tables that this fills.
"""

import re
from typing import Any

from kernelcup.model.failure import Cause

# That release told wrong answers apart by its wording alone.
_WORDING = {
    " are outside rtol=": Cause.WRONG_VALUES,
    " has dtype ": Cause.WRONG_DTYPE,
    " has shape ": Cause.WRONG_SHAPE,
}
_CASE = re.compile(r"^In (test|benchmark) \d+ \(.*?\): ")
_EXCEPTION = re.compile(r"^[\w.]*(Error|Exception|Exit)\b.*", re.M)

# Each such run is a submission of its own. The release dropped the metadata of a sweep's lines, and its
# `rejudge` copied an entry for each version of a task, so that withdrawing the last copy ended the entry.
MARK_SUBMISSIONS = [
    "INSERT OR IGNORE INTO unknown_metadata SELECT id FROM runs WHERE submission = id",
    """INSERT OR IGNORE INTO never_rejudged SELECT id FROM runs AS early WHERE submission = id AND (
        SELECT min(submission IN (SELECT submission FROM withdrawn)) FROM runs
        WHERE (digest, task, author_key, mode) = (early.digest, early.task, early.author_key, 'leaderboard')
        GROUP BY task_version HAVING task_version != early.task_version AND max(created) > early.created
        ORDER BY max(created) DESC)""",
]


def migrate_run(run: dict[str, Any]) -> dict[str, Any]:
    """Adds the keys that a run's JSON lacks, and moves the readings of a former timer to `retired`."""
    added = {"submission": run.get("id"), "received": run.get("created"), "retired": _retired(run)}
    if "cause" not in run and run.get("verdict") != "accepted":
        message = _CASE.sub("", str(run.get("message"))).removeprefix("The build failed:\n")
        wording = _WORDING if run.get("verdict") == "wrong_answer" else {}
        causes = (cause.value for words, cause in wording.items() if words in message)
        exception = _EXCEPTION.search(message)
        headline = exception[0] if exception else message.partition("\n")[0].removesuffix(" The worst:")
        added |= {"cause": next(causes, "unrecorded"), "headline": headline}
    return added | run


def _retired(run: dict[str, Any]) -> dict[str, Any]:
    match run:
        case {"environment": {"allowance_us": float(allowance_us)}, "benchmarks": list(cases)}:
            ceilings_us = [case.get("ceiling_samples_us") for case in cases if isinstance(case, dict)]
            return {"allowance_us": allowance_us, "ceiling_samples_us": ceilings_us}
    return {}
