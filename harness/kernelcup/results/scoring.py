"""Turns the report of a job into a run."""

import statistics
from typing import Any, NamedTuple

from msgspec.structs import replace

from kernelcup.model import VERSION
from kernelcup.model.failure import Cause, Failure
from kernelcup.model.options import Choices, Request
from kernelcup.model.profile import make_profile
from kernelcup.model.run import NO_DEVICE, CaseResult, Environment, Mode, Run, Verdict
from kernelcup.model.statistics import Estimate, score, score_estimate
from kernelcup.model.submission import Submission, new_id, now
from kernelcup.model.task import RankingBy
from kernelcup.protocol.jobs import EntryResult, Finished, Job
from kernelcup.results.every_case import every_case
from kernelcup.results.notes import notes_on

REFUSED_AS_PUBLISHED = (
    "The task's own rule alone would refuse this entry, since it misses the reference by more than the "
    "tolerance. It is right all the same: the reference's own rounding, or a tie, explains the difference."
)
PASSED_AS_PUBLISHED = "The task's own rule alone would accept this entry."


class JobReport(NamedTuple):
    job: Job
    finished: Finished
    outputs: list[str]
    """What each entry printed."""
    environment: Environment
    on_gpu: bool
    duration_s: float


def make_run(request: Request, report: JobReport, index: int = 0) -> Run:
    """Makes the run of the job's entry with that index."""
    task, submission, choices, _ = request
    finished, failure = report.finished, report.finished.failure
    result = finished.results[index] if finished.results else EntryResult()
    cases = {"test": tuple(result.tests), "benchmark": tuple(result.benchmarks)}
    notes: list[str] = []
    if task.judges_every_case:
        failure, cases["test"], cases["benchmark"], notes = every_case(
            task, report.job.cases, result, failure
        )
    elif failure and finished.results:
        # An entry that did not load fails its first case.
        case = failure.case or report.job.cases[0]
        cases[case.kind] += (
            CaseResult(params=case.params, verdict=failure.verdict, accuracy=failure.accuracy),
        )
    total = None if failure or result.stand_in else _total(result.benchmarks, task.ranking_by)
    floors_us = [case.floor_us for case in result.benchmarks if case.floor_us]
    has_floor = len(floors_us) == len(result.benchmarks)
    environment = replace(
        report.environment,
        timing_method=report.job.method if finished.results else None,
        hand_over_us=finished.overhead.usual_ns / 1000 if finished.overhead else None,
    )
    run = Run(
        **_identity(submission, choices),
        **_verdict(failure, submission),
        task=task.name,
        task_version=task.version,
        score_us=total.value if total else None,
        uncertainty_us=total.high - total.value if total else None,
        speed_of_light=score(floors_us, task.ranking_by) / total.value if total and has_floor else None,
        own_kernel_share=None if failure else _own_kernel_share(result),
        as_published=None if task.judges_every_case else _as_published(failure, result),
        probes={**result.probes, **dict.fromkeys(report.job.unfit_probes, "skipped")},
        ranked=total is not None and choices.mode is Mode.LEADERBOARD and not choices.is_altered,
        seed=report.job.seed,
        tests=cases["test"],
        benchmarks=cases["benchmark"],
        profile=make_profile(result.profile) if result.profile else None,
        launched=tuple(sorted(result.used.get("kernel", ()))),
        imported=tuple(sorted(result.used.get("module", ()))),
        notes=(*notes_on(task, submission.entry, result, environment, report.on_gpu), *notes),
        output=report.outputs[index],
        duration_s=report.duration_s,
        environment=environment,
    )
    if run.as_published is not None and run.as_published != (failure is None):
        run = replace(
            run, notes=(*run.notes, REFUSED_AS_PUBLISHED if failure is None else PASSED_AS_PUBLISHED)
        )
    if run.verdict is Verdict.WRONG_ANSWER and choices.command:
        return replace(run, message=f"{run.message}\nTo repeat it: {choices.command} --seed {run.seed}")
    return run


def run_as_published(request: Request, report: JobReport) -> Run:
    """Makes the run that the format's own rule would give. It has a score only if ours alone refused it."""
    result = EntryResult(benchmarks=report.finished.benchmarks_as_published)
    return make_run(
        request, report._replace(finished=replace(report.finished, failure=None, results=[result]))
    )


def unjudged_run(submission: Submission, choices: Choices, failure: Failure, task: str, version: str) -> Run:
    """Makes the run of an entry that never reached a device."""
    return Run(
        **_identity(submission, choices),
        **_verdict(failure, submission),
        task=task,
        task_version=version,
        as_published=False if failure.verdict.is_judgement else None,
        seed=0,
        environment=Environment(device=NO_DEVICE, versions={"kernelcup": VERSION}),
    )


def lent_run(run: Run, submission: Submission, choices: Choices) -> Run:
    """Copies a run's judgement for another submission of the same source."""
    notes = (*run.notes, f"Not judged again: the source is that of run {run.id}.")
    return replace(
        run, **_identity(submission, choices) | {"created": run.created}, notes=notes, duration_s=0.0
    )


def with_baseline(run: Run, times_us: list[float], ranking_by: RankingBy) -> Run:
    """Adds the baseline's times, one for each benchmark that the run has timed, and the speedup."""
    times = iter(times_us)
    benchmarks = tuple(
        replace(case, baseline_us=next(times)) if case.time_us else case for case in run.benchmarks
    )
    return replace(
        run, benchmarks=benchmarks, speedup=run.score_us and score(times_us, ranking_by) / run.score_us
    )


def _identity(submission: Submission, choices: Choices) -> dict[str, Any]:
    return {
        "id": new_id(),
        "created": now(),
        "submission": submission.id,
        "received": submission.received,
        "name": submission.entry.name,
        "author": submission.entry.author or "anonymous",
        "entry": submission.entry,
        "metadata": submission.metadata,
        "mode": choices.mode,
        "altered": choices.is_altered,
        "overrides": choices.overrides,
    }


def _verdict(failure: Failure | None, submission: Submission) -> dict[str, Any]:
    if failure is None:
        return {"verdict": Verdict.ACCEPTED, "message": ""}
    # The worker named the place, and may have made it up.
    is_own_file = failure.location and failure.location.file in submission.entry.files
    return {
        "verdict": failure.verdict,
        "cause": failure.cause.value,
        "message": str(failure),
        "headline": failure.headline or failure.message.partition("\n")[0],
        "location": failure.location if is_own_file else None,
        "mismatch": failure.mismatch,
    }


def _as_published(failure: Failure | None, result: EntryResult) -> bool | None:
    if failure and not failure.verdict.is_judgement and failure.cause is not Cause.CONSTANT_ANSWER:
        return None
    # An entry that failed before its first case never met either rule.
    return result.as_published and not (failure and failure.case is None)


def _own_kernel_share(result: EntryResult) -> float | None:
    cases = result.benchmarks
    known = [(case.own_kernel_share, case.time_us) for case in cases if case.own_kernel_share is not None]
    return statistics.fmean(*zip(*known, strict=True)) if known else result.own_kernel_share


def _total(cases: list[CaseResult], ranking_by: RankingBy) -> Estimate | None:
    times = [Estimate(case.time_us, *case.interval_us) for case in cases if case.time_us and case.interval_us]
    return score_estimate(times, ranking_by) if times else None
