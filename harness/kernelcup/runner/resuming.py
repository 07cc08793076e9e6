"""Takes a run to its last case. A failure that ends the worker leaves the other cases to a new one."""

from collections.abc import Callable

from msgspec.structs import replace

from kernelcup.model.run import Verdict
from kernelcup.model.task import Case
from kernelcup.protocol.jobs import EntryResult, Finished
from kernelcup.results.scoring import JobReport

# An entry that hangs on every case should not hold the card for hours, nor a broken reference for minutes.
COSTLY = (Verdict.TIMEOUT, Verdict.TASK_ERROR)
MOST_COSTLY_FAILURES = 3


def to_the_last_case(execute: Callable[..., JobReport], cases: list[Case]) -> JobReport:
    """The report reads as if one job had judged them all, and its seed repeats them all."""
    whole, remaining = execute(cases), cases
    while (failure := whole.finished.failure) and failure.case and failure.verdict is not Verdict.JUDGE_ERROR:
        result = replace(whole.finished.results[0], failures=[*whole.finished.results[0].failures, failure])
        whole = whole._replace(finished=replace(whole.finished, failure=None, results=[result]))
        later = remaining[remaining.index(failure.case) + 1 :]
        if not (remaining := [case for case in later if not result.settles(case)]):
            break
        if sum(failure.verdict in COSTLY for failure in result.failures) >= MOST_COSTLY_FAILURES:
            result.notes.append(
                f"After {MOST_COSTLY_FAILURES} timeouts or task errors, no more cases were run."
            )
            break
        whole = _joined(whole, execute(remaining, seed=whole.job.seed))
    return whole


def _joined(first: JobReport, second: JobReport) -> JobReport:
    (one,), (other,) = first.finished.results, second.finished.results or [EntryResult()]
    result = EntryResult(
        tests=one.tests + other.tests,
        benchmarks=one.benchmarks + other.benchmarks,
        failures=one.failures + other.failures,
        profile=one.profile or other.profile,
        stand_in=one.stand_in or other.stand_in,
        skipped_tuning=one.skipped_tuning or other.skipped_tuning,
        used={kind: names | other.used.get(kind, set()) for kind, names in one.used.items()},
        probes=other.probes
        | {probe: how for probe, how in one.probes.items() if other.probes.get(probe) != "failed"},
        notes=list(dict.fromkeys(one.notes + other.notes)),
    )
    return first._replace(
        finished=Finished(failure=second.finished.failure, results=[result]),
        outputs=[first.outputs[0] + second.outputs[0]],
        environment=second.environment if other.benchmarks else first.environment,
        duration_s=first.duration_s + second.duration_s,
    )
