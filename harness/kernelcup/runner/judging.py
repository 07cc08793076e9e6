"""The jobs that make up a run, a comparison and a task's check."""

from pathlib import Path

from msgspec.structs import replace

from kernelcup.model.errors import InputError
from kernelcup.model.failure import Rejection
from kernelcup.model.options import Choices, Limits, Request
from kernelcup.model.run import Mode, Run
from kernelcup.model.task import Case, Params, Task
from kernelcup.protocol import jobs
from kernelcup.results.scoring import JobReport, make_run, run_as_published, with_baseline
from kernelcup.results.soundness import Soundness
from kernelcup.runner.baselines import BaselineTimes, baseline_limits
from kernelcup.runner.dumps import Dump
from kernelcup.runner.executor import Executor
from kernelcup.runner.judges import Caller
from kernelcup.runner.resuming import to_the_last_case

# The seed is fixed, so that a task gets the same answer every time.
AUDIT_SEED = 0


def judge_one(request: Request, executor: Executor, caller: Caller) -> Run:
    task, submission, choices, limits = request
    purpose, cases = _purpose(choices), choices.cases(task, executor.device.is_gpu)

    def execute(cases: list[Case], seed: int | None = choices.seed) -> JobReport:
        seeded = replace(choices, seed=seed)
        return executor.execute(task, [submission.entry], cases, purpose, seeded, limits, caller)

    if limits.dump_folder is None:
        report = to_the_last_case(execute, cases) if task.judges_every_case else execute(cases)
        run = make_run(request, report)
    else:
        with Dump(Path(limits.dump_folder)) as dump:
            dumping = caller._replace(dump_files=dump.files)
            report = executor.execute(task, [submission.entry], cases, purpose, choices, limits, dumping)
            run = make_run(request, report)
            if run.cause and run.verdict.is_judgement:
                return _noting(run, dump.keep(report.finished.dump_error))
    has_times = task.judges_every_case and any(case.time_us for case in run.benchmarks)
    if (run.score_us or has_times) and purpose != "profile":
        run = _beside_baseline(run, request, executor, caller)
        return replace(run, speedup_as_published=run.speedup if run.as_published else None)
    if (published := run_as_published(request, report)).score_us:
        return replace(
            run, speedup_as_published=_beside_baseline(published, request, executor, caller).speedup
        )
    return run


def judge_in_turns(requests: list[Request], executor: Executor, caller: Caller) -> list[Run]:
    """The entries take turns, call by call, so that all meet the same conditions."""
    task, _, choices, limits = requests[0]
    entries = [request.submission.entry for request in requests]
    cases = choices.cases(task, executor.device.is_gpu)
    report = executor.execute(task, entries, cases, "compare", choices, limits, caller)
    # One entry's failure ends the job, and the others still get what they earn.
    return [
        make_run(request, report, number)
        if report.finished.culprit in (None, number)
        else make_run(
            request, executor.execute(task, [entries[number]], cases, "score", choices, limits, caller)
        )
        for number, request in enumerate(requests)
    ]


def check_task(task: Task, limits: Limits, executor: Executor, caller: Caller) -> Soundness:
    tests, benchmarks = task.cases(executor.device.is_gpu)
    if not (distinct := _distinct(tests + benchmarks)):
        raise InputError(
            f"The task has no cases for {executor.device.name}, so there is nothing to check here."
        )
    try:
        answer = executor.consult(task, jobs.Audit(distinct, AUDIT_SEED), limits, caller)
    except Rejection as rejection:
        return Soundness(task.name, executor.device.name, failure=rejection.failure)
    assert isinstance(answer, jobs.Audited)
    soundness = Soundness(task.name, executor.device.name, answer.findings, notes=answer.notes)
    # All cases run as tests, since nothing needs timing.
    cases = [Case("test", number, params) for number, params in enumerate(distinct, 1)]
    choices = Choices(mode=Mode.TEST, seed=AUDIT_SEED)
    for role, entry in (("baseline", task.baseline), ("starter", task.starter)):
        if entry:
            report = executor.execute(task, [entry], cases, "repeat", choices, limits, caller)
            soundness = soundness.with_entry(role, report.finished.failure, distinct[0])
    return soundness


def outline(request: Request, executor: Executor, caller: Caller) -> jobs.Outlined | None:
    """What a prebuild needs to know of the task's inputs."""
    cases = request.choices.cases(request.task, executor.device.is_gpu)
    asked = jobs.Outline(_distinct([case.params for case in cases]))
    try:
        answer = executor.consult(request.task, asked, request.limits, caller)
    except Rejection:
        return None
    assert isinstance(answer, jobs.Outlined)
    return answer


def _purpose(choices: Choices) -> jobs.Purpose:
    if choices.mode is Mode.PROFILE:
        return "profile"
    if choices.seed is not None:
        return "repeat"
    return "quick score" if choices.mode is Mode.QUICK else "score"


def _noting(run: Run, note: str) -> Run:
    return replace(run, notes=(*run.notes, note))


def _beside_baseline(run: Run, request: Request, executor: Executor, caller: Caller) -> Run:
    task, _, choices, limits = request
    if task.baseline is None:
        return run
    known = BaselineTimes(task, run.environment)
    if run.entry.digest == task.baseline.digest and not choices.variables:
        known.add(run.benchmarks)
    cases = choices.cases(task, executor.device.is_gpu)
    numbered = {number: case for number, case in enumerate(run.benchmarks, 1) if case.time_us}
    unknown = [case.params for case in numbered.values() if known.get(case.params) is None]
    if missing := [case for case in cases if case.kind == "benchmark" and case.params in unknown]:
        plain = Choices(mode=choices.mode, seed=run.seed), baseline_limits(task, limits)
        finished = executor.execute(task, [task.baseline], missing, "baseline", *plain, caller).finished
        if failure := finished.failure:
            return _noting(run, f"The baseline could not be timed ({failure.verdict}). {failure}")
        known.add(finished.results[0].benchmarks)
    timed = [known.get(case.params) for case in numbered.values()]
    for (number, case), baseline in zip(numbered.items(), timed, strict=True):
        if baseline is None:
            return run
        if baseline.not_replayed and case.proof == "replay":
            run = _noting(
                run,
                f"The speedup on benchmark {number} is too high: the judge's clock timed the baseline's "
                f"whole call, and only the entry was replayed. {baseline.not_replayed}",
            )
    return with_baseline(run, [baseline.time_us for baseline in timed if baseline], task.ranking_by)


def _distinct(cases: list[Params]) -> list[Params]:
    return [params for number, params in enumerate(cases) if params not in cases[:number]]
