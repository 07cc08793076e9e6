"""Carries out one job at a time on a device, in three stages: prepare, measure and finish.

Only measuring holds the card, and after it no worker is left. A job that had to wait was prepared meanwhile.
"""

import contextlib
import secrets
import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from kernelcup.diagnosis.endings import blaming_the_machine, lost_worker, minding_the_disk
from kernelcup.model.entry import Entry
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.options import Choices, Limits
from kernelcup.model.run import Environment, TimingMethod, Verdict
from kernelcup.model.task import Case, Task
from kernelcup.protocol import jobs
from kernelcup.results.scoring import JobReport
from kernelcup.runner import self_test
from kernelcup.runner.baselines import BaselineTimes
from kernelcup.runner.crews import Crew, Lineup
from kernelcup.runner.devices import Conditions, reserved
from kernelcup.runner.gpus import driver_version
from kernelcup.runner.head_starts import HeadStarts, Waiting
from kernelcup.runner.judges import Caller, WarmJudges
from kernelcup.runner.processes import LAST_WORDS_S, Launcher, environment_for, memory_limit_bytes

# JSON readers that hold numbers as doubles keep this many.
SEED_BITS = 53
# A machine's load changes, and the cost of a call with it.
CALIBRATION_LIFETIME_S = 600.0


class Executor:
    """Only the thread of its device's queue may use it."""

    def __init__(self, launcher: Launcher, waiting: Waiting | None = None) -> None:
        self.device = launcher.device
        self._launcher = launcher
        self._judges = WarmJudges(launcher)
        self.head_starts = HeadStarts(launcher, self._judges, waiting)
        self._overhead: jobs.Overhead | None = None
        self._overhead_expires = 0.0
        self._unfit_probes: dict[str, frozenset[str]] = {}

    def close(self) -> None:
        self.head_starts.close()
        self._judges.close()

    def timing_method(self, caller: Caller) -> tuple[TimingMethod, str | None]:
        """How this device times a case, and, for a GPU that cannot replay, why not."""

        def replay_entry() -> jobs.Finished:
            job = self._job(
                self_test.TASK, [self_test.ENTRY], [self_test.CASE], "baseline", Choices(), Limits()
            )
            quiet = Caller(lambda progress: None, caller.has_left)
            report = self._carry_out(
                self_test.TASK, replace(job, method="replay"), Choices(), Limits(), quiet
            )
            self._judges.drop(self_test.TASK)
            return report.finished

        if not self.device.is_gpu:
            return "clock", None
        obstacle = self._self_test().obstacle(replay_entry)
        self.head_starts.can_replay = not obstacle
        return "clock" if obstacle else "replay", obstacle

    def consult(
        self, task: Task, request: jobs.Audit | jobs.Outline, limits: Limits, caller: Caller
    ) -> jobs.Answer:
        """Asks about the task itself. Raises `Rejection` if its judge cannot answer."""
        self._require(task, limits)
        with blaming_the_machine(), self._holding_the_card(caller):
            return self._judges.of(task, limits).ask(request, task.timeout_s("test"), caller)

    def execute(
        self,
        task: Task,
        entries: Sequence[Entry],
        cases: list[Case],
        purpose: jobs.Purpose,
        choices: Choices,
        limits: Limits,
        caller: Caller,
        is_timed: bool = True,
    ) -> JobReport:
        job = self._job(task, entries, cases, purpose, choices, limits)
        job = replace(job, dumps=bool(caller.dump_files))
        try:
            self._require(task, limits)
            if is_timed and any(case.kind == "benchmark" for case in cases):
                method, obstacle = self.timing_method(caller)
                job = replace(job, method=method, cannot_replay=obstacle)
                job = replace(job, precedes_baseline=self._lacks_baseline(task, job))
        except Rejection as rejection:
            return self._unjudged(job, rejection)
        while True:
            job = replace(job, unfit_probes=self._unfit_probes.get(task.version, frozenset()))
            report = self._carry_out(task, job, choices, limits, caller)
            if self.head_starts.may_have_crowded(report.finished) and not job.dumps:
                with self.head_starts.suspended():
                    report = self._carry_out(task, job, choices, limits, caller)
            if report.finished.unfit_probe is None:
                break
            self._unfit_probes[task.version] = job.unfit_probes | {report.finished.unfit_probe}
        failure = report.finished.failure
        if job.method == "replay" and failure and failure.cause is Cause.MACHINE_FAILED:
            self._self_test().forget()
        return report

    def _job(
        self,
        task: Task,
        entries: Sequence[Entry],
        cases: list[Case],
        purpose: jobs.Purpose,
        choices: Choices,
        limits: Limits,
    ) -> jobs.Job:
        return jobs.Job(
            entries=list(entries),
            cases=cases,
            purpose=purpose,
            seed=secrets.randbits(SEED_BITS) if choices.seed is None else choices.seed,
            timeout_s=limits.timeout_s or task.timeout_s(choices.mode),
            build_timeout_s=limits.build_timeout_s,
        )

    def _lacks_baseline(self, task: Task, job: jobs.Job) -> bool:
        if task.baseline is None or not job.is_scored:
            return False
        known = BaselineTimes(task, replace(self._environment(), timing_method=job.method))
        return any(case.kind == "benchmark" and not known.get(case.params) for case in job.cases)

    def _carry_out(
        self, task: Task, job: jobs.Job, choices: Choices, limits: Limits, caller: Caller
    ) -> JobReport:
        if time.monotonic() < self._overhead_expires:
            job = replace(job, overhead=self._overhead)
        lineup = Lineup(task, job.entries, choices.variables, limits, job.method == "replay")
        try:
            with blaming_the_machine(), contextlib.closing(self.head_starts.take(lineup)) as crew:
                patience_s = max(job.timeout_s, task.timeout_s(choices.mode))
                return self._finish(crew, self._measure(crew, job, patience_s, caller), limits)
        except Rejection as rejection:
            return self._unjudged(job, rejection)

    def _measure(self, crew: Crew, job: jobs.Job, patience_s: float, caller: Caller) -> JobReport:
        def on_progress(progress: jobs.Progress) -> None:
            if progress.stage == "timing":
                conditions.look(len(self._judges) + len(children) + self.head_starts.context_count)
            caller.on_progress(replace(progress, stage="baseline") if job.purpose == "baseline" else progress)

        def on_lull(begins: bool) -> None:
            if begins:
                self.head_starts.begin(crew.lineup, job)
            else:
                self.head_starts.settle()

        children, conditions, environment = crew.processes, Conditions(self.device), self._environment()
        with self._holding_the_card(caller), contextlib.ExitStack() as ending:
            for child in children:
                ending.callback(child.end)
            started = time.monotonic()
            crew.start()
            judge = self._judges.of(crew.lineup.task, crew.lineup.limits)
            judge.start()
            # Where the GPU cannot be used at all, the judge says best why.
            judge.await_start(caller)
            crew.await_start(caller.check)
            listening = caller._replace(on_progress=on_progress, on_lull=on_lull)
            finished = judge.ask(job, patience_s, listening, [child.connection for child in children])
            assert isinstance(finished, jobs.Finished)
            if finished.failure and finished.failure.cause is Cause.CRASH:
                children[finished.culprit or 0].end(LAST_WORDS_S)
        outputs = [worker.process.end().output for worker in crew.workers]
        environment = replace(environment, **conditions.summary())
        return JobReport(job, finished, outputs, environment, self.device.is_gpu, time.monotonic() - started)

    def _finish(self, crew: Crew, report: JobReport, limits: Limits) -> JobReport:
        """Adds what only the runner knows: how a worker ended, and the state of its folder."""
        finished, failure = report.finished, report.finished.failure
        if finished.overhead and not report.job.overhead:
            self._overhead = finished.overhead
            self._overhead_expires = time.monotonic() + CALIBRATION_LIFETIME_S
        was_cut_short = failure and (failure.cause is Cause.CRASH or failure.verdict is Verdict.TIMEOUT)
        if failure:
            culprit = crew.workers[finished.culprit or 0]
            if failure.cause is Cause.CRASH:
                failure = lost_worker(culprit.process.end(), failure.case, memory_limit_bytes(limits))
            failure = minding_the_disk(failure, culprit.folder.damage())
        if not was_cut_short and not (failure and failure.verdict is Verdict.JUDGE_ERROR):
            for worker in crew.workers:
                worker.folder.keep()
        return report._replace(finished=replace(finished, failure=failure))

    def _unjudged(self, job: jobs.Job, rejection: Rejection) -> JobReport:
        environment = Environment(device=self.device.name)
        with contextlib.suppress(Rejection):
            environment = self._environment()
        finished = jobs.Finished(failure=rejection.failure)
        return JobReport(job, finished, [""] * len(job.entries), environment, self.device.is_gpu, 0.0)

    def _environment(self) -> Environment:
        machine = self._launcher.machine
        driver = {"driver": str(driver_version())} if self.device.is_gpu else {}
        return Environment(
            device=self.device.name,
            versions=machine.versions | driver,
            missing_protections=machine.missing_protections,
        )

    def _self_test(self) -> self_test.SelfTest:
        return self_test.SelfTest([self._environment().versions, environment_for(self.device)])

    def _require(self, task: Task, limits: Limits) -> None:
        if task.unsupported:
            raise Rejection(Cause.UNSUPPORTED_TASK, task.unsupported)
        self._launcher.require(limits)

    @contextlib.contextmanager
    def _holding_the_card(self, caller: Caller) -> Iterator[None]:
        with reserved(self.device, lambda: caller.tell(jobs.Progress("waiting"))):
            try:
                yield
            finally:
                # A judge that was left halfway may still be using the GPU.
                self._judges.drop()
                self.head_starts.settle()
