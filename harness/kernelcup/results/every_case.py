"""The cases of a run that went on after its failures, and the one failure that gives it its verdict."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kernelcup.model.failure import Failure
from kernelcup.model.run import CaseResult, Verdict
from kernelcup.model.task import PASS, TRIAL, Case, Task, describe_params
from kernelcup.protocol.jobs import EntryResult

NO_TRIALS = "Other layouts and sizes are tried once every given case has passed."


class EveryCase(NamedTuple):
    failure: Failure | None
    tests: tuple[CaseResult, ...]
    benchmarks: tuple[CaseResult, ...]
    notes: list[str]


def every_case(task: Task, cases: list[Case], result: EntryResult, last: Failure | None) -> EveryCase:
    """`last` is the failure that ended the job, if one did."""
    failures: list[Failure] = []
    declined: dict[tuple[str, str], str] = {}
    for failure in filter(None, [*result.failures, last]):
        params = failure.case.params if failure.case else {}
        if TRIAL in params and failure.verdict is Verdict.UNSUPPORTED:
            note = f"A trial was left out ({describe_params(params)}): {failure.message}"
            declined.setdefault((params[TRIAL], failure.message), note)
        elif hint := task.hints.get(params.get(TRIAL, failure.cause.value)):
            failures.append(replace(failure, message=f"{failure.message}\n{hint}"))
        else:
            failures.append(failure)
    # A benchmark whose test has failed is not run, and shares that failure.
    failed = {
        repr(failure.case.params): _failed(failure, failure.case) for failure in failures if failure.case
    }

    def of_kind(kind: str, passed: list[CaseResult]) -> list[CaseResult]:
        known = failed | {repr(case.params): case for case in passed}
        keys = (repr(case.params) for case in cases if case.kind == kind)
        return [known[key] for key in keys if key in known]

    tests, benchmarks = of_kind("test", result.tests), of_kind("benchmark", result.benchmarks)
    has_no_trials = result.tests and any(TRIAL in case.params and result.settles(case) for case in cases)
    return EveryCase(
        min(failures, key=lambda failure: not failure.verdict.is_judgement, default=None),
        tuple(tests),
        tuple(_with_backward_time(case, benchmarks) for case in benchmarks),
        [*declined.values(), *([NO_TRIALS] if has_no_trials else [])],
    )


def forward_of(case: CaseResult, cases: Sequence[CaseResult]) -> CaseResult | None:
    """For a case with a backward pass, finds the same case without it, if both were timed alike."""
    alone = {key: value for key, value in case.params.items() if key != PASS}
    alike = (
        other for other in cases if other.params == alone and other.time_us and other.proof == case.proof
    )
    return next(alike, None) if PASS in case.params and case.time_us else None


def _with_backward_time(case: CaseResult, cases: list[CaseResult]) -> CaseResult:
    forward = forward_of(case, cases)
    # Noise can make both passes read no longer than one, and then the backward pass has no time to report.
    if not (forward and case.time_us and forward.time_us and case.time_us > forward.time_us):
        return case
    return replace(case, backward_us=case.time_us - forward.time_us)


def _failed(failure: Failure, case: Case) -> CaseResult:
    return CaseResult(
        params=case.params,
        verdict=failure.verdict,
        cause=failure.cause.value,
        message=failure.message,
        accuracy=failure.accuracy,
    )
