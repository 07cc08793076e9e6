"""Runs as FlashInfer's traces."""

from collections.abc import Iterator
from typing import Any

from kernelcup.model.entry import digest_of
from kernelcup.model.failure import Cause
from kernelcup.model.run import CaseResult, Run, Verdict

STATUSES = {
    Verdict.ACCEPTED: "PASSED",
    Verdict.WRONG_ANSWER: "INCORRECT_NUMERICAL",
    Verdict.COMPILE_ERROR: "COMPILE_ERROR",
    Verdict.TIMEOUT: "TIMEOUT",
}
FINER_STATUSES: dict[str | None, str] = {
    Cause.WRONG_SHAPE: "INCORRECT_SHAPE",
    Cause.WRONG_STRUCTURE: "INCORRECT_SHAPE",
    Cause.WRONG_DTYPE: "INCORRECT_DTYPE",
}


def flashinfer_traces(run: Run) -> Iterator[dict[str, Any]]:
    """Yields a trace for each timed case, or for the case that failed. The format has no untimed pass."""
    # After --set, the workload that a trace would name is not the one that ran.
    if run.overrides:
        return
    if run.verdict is Verdict.ACCEPTED:
        cases = [case for case in run.benchmarks if case.time_us and case.baseline_us]
    elif run.verdict.is_judgement:
        cases = [case for case in run.tests + run.benchmarks if case.verdict is not Verdict.ACCEPTED]
    else:
        return
    for case in cases:
        axes = {name: size for name, size in case.params.items() if type(size) is int and size >= 0}
        workload = case.params.get("workload") or {"uuid": digest_of(case.params), "axes": axes, "inputs": {}}
        evaluation = _evaluation(run, case)
        yield {"definition": run.task, "solution": run.name, "workload": workload, "evaluation": evaluation}


def _evaluation(run: Run, case: CaseResult) -> dict[str, Any]:
    status = FINER_STATUSES.get(run.cause) or STATUSES.get(case.verdict, "RUNTIME_ERROR")
    evaluation: dict[str, Any] = {
        "status": status,
        "environment": {"hardware": run.environment.device, "libs": run.environment.versions},
        "timestamp": run.created,
        "log": "\n".join(filter(None, [run.message, *run.notes, run.output])),
    }
    if status in ("PASSED", "INCORRECT_NUMERICAL"):
        errors = {name: getattr(case.accuracy, name) for name in ("max_relative_error", "max_absolute_error")}
        # Only FlashInfer's own rule measures these.
        evaluation["correctness"] = {
            name: "NaN" if error is None else error for name, error in errors.items()
        }
    if case.time_us and case.baseline_us:
        evaluation["performance"] = {
            "latency_ms": case.time_us / 1000,
            "reference_latency_ms": case.baseline_us / 1000,
            "speedup_factor": case.baseline_us / case.time_us,
        }
    return evaluation
