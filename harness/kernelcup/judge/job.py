"""Takes a job from loading to its end."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from kernelcup.correctness.probes import UnfitProbe
from kernelcup.cuda.driver import DriverError
from kernelcup.diagnosis.endings import JUDGE_OUT_OF_MEMORY, worker_not_started
from kernelcup.diagnosis.tracebacks import is_out_of_memory
from kernelcup.judge import capacity
from kernelcup.judge.candidate import Candidate, RecoverableRejection
from kernelcup.judge.problem import Problem
from kernelcup.judge.replay import ReplayerClient
from kernelcup.judge.seeds import Seeds, model_seed
from kernelcup.judge.timing import Timing
from kernelcup.judge.transfer import Transfer
from kernelcup.model.failure import Cause, Failure, Rejection
from kernelcup.model.feedback import NEVER_COMPILED
from kernelcup.model.run import Verdict
from kernelcup.model.task import TRIAL, Case, Params
from kernelcup.protocol import calls
from kernelcup.protocol.channel import Channel
from kernelcup.protocol.jobs import DUMP_PARTS, BeginLull, EndLull, Finished, Job, Progress, Request, Stage
from kernelcup.protocol.worker_client import HEARTBEAT_S, WorkerClient
from kernelcup.tensors.inputs import on_host
from kernelcup.tensors.memory import Memory

CALIBRATION_S = 60.0
MOST_REPEATED_GPU_BYTES = 1 << 30
MOST_REPEATED_CPU_BYTES = 64 << 20
# A test is repeated only while this share of the deadline is left, so that repeats make no entry miss it.
LEAST_TIME_LEFT = 0.75
CONSTANT_ANSWER = (
    "The task cannot rank anyone: nothing tells its answer from zeros or from another input's answer, so a "
    "kernel that ignores its input would win."
)


@dataclass
class Resources:
    """What stays the same from one job to the next."""

    problem: Problem
    memory: Memory
    runner: Channel[Request]
    flush_cache: Callable[[], None]

    @property
    def on_gpu(self) -> bool:
        return self.memory.device.type == "cuda"


class JobRun:
    def __init__(self, resources: Resources, job: Job, descriptors: Sequence[int]) -> None:
        socket_count = len(descriptors) - len(DUMP_PARTS) * job.dumps
        connections = [socket.socket(fileno=number) for number in descriptors[:socket_count]]
        self._dump_descriptors = descriptors[socket_count:]
        self._resources, self._job, self._problem = resources, job, resources.problem
        self._case: Case | None = None
        self._stage: Stage = "loading"
        self._cases_done = 0
        self._is_quiet = False
        self._reported = (0.0, Progress("waiting"))
        self._seeds = Seeds(job.seed)
        self._candidates = [self._candidate(connection) for connection in connections[: len(job.entries)]]
        self._replayers = [
            ReplayerClient(connection, self._report) for connection in connections[len(job.entries) :]
        ]
        self._timing = Timing(job, self._problem, resources.memory, self._candidates, self._replayers)
        self._current = self._candidates[0]
        self._probed: list[Params] = []
        self._problem.unfit_probes = job.unfit_probes

    def run(self) -> Finished:
        failure = self._first_failure()
        dump_error = self._dump()
        is_over = failure.verdict is not Verdict.TASK_ERROR if failure else not self._job.precedes_baseline
        if is_over:
            self._problem.end_run()
        current, benchmarks_as_published = self._current, []
        failure = failure and replace(failure, case=self._case, accuracy=current.accuracy)
        if current.objection and not (
            failure and failure.verdict in (Verdict.TASK_ERROR, Verdict.JUDGE_ERROR)
        ):
            as_published = current.result.as_published and not (failure and failure.verdict.is_judgement)
            benchmarks_as_published = current.result.benchmarks if as_published and not failure else []
            failure, current.result = current.objection
            current.result.as_published = as_published
        return Finished(
            failure=failure,
            benchmarks_as_published=benchmarks_as_published,
            culprit=self._candidates.index(self._current) if failure else None,
            results=[candidate.result for candidate in self._candidates],
            overhead=self._timing.overhead if self._job.method else None,
            dump_error=dump_error,
        )

    def _dump(self) -> str | None:
        """Saves the call that failed, or says why not. Its inputs are drawn again, as they were before it."""
        problem = self._problem
        try:
            with contextlib.ExitStack() as stack:
                files = [stack.enter_context(os.fdopen(number, "wb")) for number in self._dump_descriptors]
                if files and (call := self._current.failed_call):
                    inputs, output, expected = files
                    torch.save(on_host(problem.generate(call.draw)), inputs)
                    if call.has_returned:
                        torch.save(call.output, output)
                    if problem.has_reference:
                        torch.save(on_host(problem.reference(problem.generate(call.draw))), expected)
        except Exception as error:
            return str(error) or "The judge ran out of memory."
        return None

    def _candidate(self, connection: socket.socket) -> Candidate:
        worker = WorkerClient(connection, self._job.timeout_s, self._job.build_timeout_s, self._report)
        transfer = Transfer(worker, self._resources.memory, self._resources.flush_cache)
        return Candidate(self._job, worker, transfer, self._problem, self._seeds, self._give_turn)

    def _first_failure(self) -> Failure | None:
        on_gpu = self._resources.on_gpu
        available_bytes = capacity.available_bytes() if on_gpu else 0
        try:
            self._carry_out()
            failure = None
        except Rejection as rejection:
            failure = rejection.failure
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            failure = JUDGE_OUT_OF_MEMORY
        self._dismiss()
        if failure and on_gpu and self._case:
            return capacity.assign_blame(self._problem, self._case, available_bytes, failure)
        return failure

    def _carry_out(self) -> None:
        self._calibrate()
        self._resources.runner.send(BeginLull())
        weights_seed = model_seed(self._job.seed)
        for candidate, entry in zip(self._candidates, self._job.entries, strict=True):
            candidate.take_turn()
            candidate.worker.start_deadlines()
            candidate.worker.say(calls.Load(entry, self._problem.task.files, weights_seed))
        self._problem.begin_run(weights_seed)
        for candidate in self._candidates:
            candidate.take_turn()
            candidate.worker.expect(calls.Loaded)
        for case in self._job.cases:
            self._stage, self._case = "testing" if case.kind == "test" else "timing", case
            self._resources.memory.release_cached()
            if TRIAL in case.params:
                self._try(case)
            elif not self._current.result.settles(case):
                with self._going_on(case):
                    self._take(case)
            self._cases_done += 1
        for candidate in self._candidates:
            self._credit_kernels(candidate)

    def _take(self, case: Case) -> None:
        for candidate in self._candidates:
            candidate.begin_case()
            if (
                not candidate.objection
                and self._job.purpose != "baseline"
                and self._problem.ranks_nobody(case.params)
            ):
                candidate.refuse(Failure(Cause.CONSTANT_ANSWER, CONSTANT_ANSWER, case), is_ours_alone=True)
        (self._benchmark if case.kind == "benchmark" and self._job.method else self._test)(case)

    def _try(self, case: Case) -> None:
        """Each entry takes a trial by itself, since one may decline it and the other not."""
        for candidate in self._candidates:
            if not candidate.result.settles(case):
                with self._going_on(case), self._outliving(case):
                    candidate.begin_case()
                    # The two calls differ in the poison around their inputs.
                    candidate.call(case)
                    candidate.call(case)
                    candidate.record_untimed(case)

    @contextlib.contextmanager
    def _outliving(self, trial: Case) -> Iterator[None]:
        """A reference that fails on the GPU ends this context. A new judge then leaves the trial out."""
        if str(trial) in self._job.unfit_probes:
            raise Rejection(Cause.DECLINED, "`inputs` or the reference fails on the GPU.")
        try:
            yield
        except Rejection:
            try:
                self._resources.memory.synchronize()
            except DriverError:
                raise UnfitProbe(str(trial)) from None
            raise

    @contextlib.contextmanager
    def _going_on(self, case: Case) -> Iterator[None]:
        """Notes a failure instead of ending the job, where the task wants that and the worker can go on."""
        try:
            yield
        except Rejection as rejection:
            is_declined = rejection.failure.cause is Cause.DECLINED and TRIAL in case.params
            is_alone = len(self._candidates) == 1 and not self._job.dumps and self._job.purpose != "baseline"
            may_go_on = is_declined or (is_alone and isinstance(rejection, RecoverableRejection))
            if not (may_go_on and self._problem.task.judges_every_case):
                raise
            failure = replace(rejection.failure, case=case, accuracy=self._current.accuracy)
            self._current.result.failures.append(failure)
            self._current.failed_call = None

    def _calibrate(self) -> None:
        try:
            if self._job.method:
                self._current.worker.suspend_deadlines(CALIBRATION_S)
                self._timing.calibrate()
        except Rejection as rejection:
            if rejection.failure.cause is Cause.MACHINE_FAILED:
                raise
            raise worker_not_started(rejection.failure.message) from None

    def _await_quiet(self) -> None:
        if not self._is_quiet:
            self._resources.runner.send(EndLull())
            self._resources.runner.receive()
            self._is_quiet = True

    def _dismiss(self) -> None:
        for replayer in self._replayers:
            replayer.close()
        for candidate in self._candidates:
            candidate.worker.close()
            candidate.transfer.release()
        self._resources.memory.release_cached()

    def _test(self, case: Case) -> None:
        for candidate in self._candidates:
            first = candidate.call(case)
            # A second call sees through whatever was cached from the first.
            if self._is_worth_repeating(case, candidate, first.input_bytes):
                candidate.call(case)
        self._probe(case)
        self._record_untimed(case)

    def _is_worth_repeating(self, case: Case, candidate: Candidate, input_bytes: int) -> bool:
        if self._job.purpose == "one call" or case.number == 1:
            return self._job.purpose != "one call"
        most_bytes = MOST_REPEATED_GPU_BYTES if self._resources.on_gpu else MOST_REPEATED_CPU_BYTES
        comes_again = (
            sum(other.kind == "test" and other.params == case.params for other in self._job.cases) > 1
        )
        return input_bytes <= most_bytes and candidate.worker.share_left > LEAST_TIME_LEFT and not comes_again

    def _benchmark(self, case: Case) -> None:
        for candidate in self._candidates:
            candidate.call(case, "weighed" if self._problem.task.times_loops else "plain")
        self._probe(case)
        if any(candidate.result.stand_in for candidate in self._candidates):
            self._record_untimed(case)
            return
        with contextlib.ExitStack() as stack:
            for candidate in self._candidates:
                stack.enter_context(candidate.probing(self._problem.survey(case.params).timed_on))
            self._await_quiet()
            self._timing.time(case)

    def _probe(self, case: Case) -> None:
        if case.params not in self._probed:
            self._probed.append(case.params)
            for candidate in self._candidates:
                for probe in candidate.kinds_of_input(case)[1:]:
                    with candidate.probing(probe), candidate.worker.apart():
                        if candidate.probe:
                            candidate.call(case)

    def _credit_kernels(self, candidate: Candidate) -> None:
        """On a GPU each replay has done this. Without one, only the absence of own kernels can be shown."""
        result, remarks = candidate.result, candidate.remarks
        if remarks.failed_build:
            result.notes.append(f"{NEVER_COMPILED} {remarks.failed_build}")
        if self._resources.on_gpu or candidate.objection or not self._job.is_scored:
            return
        if remarks.stand_in != "interpreter":
            result.own_kernel_share = None if remarks.has_built else 0.0
        elif candidate.needs_no_kernels(self._job.cases[-1]):
            result.own_kernel_share = 0.0
            result.notes.append("The answer is right without the entry's own kernels, so their share is 0.")

    def _record_untimed(self, case: Case) -> None:
        for candidate in self._candidates:
            candidate.record_untimed(case)

    def _give_turn(self, candidate: Candidate) -> None:
        self._current = candidate
        self._report()

    def _report(self, building: bool = False) -> None:
        stage = "building" if building else self._stage
        progress = Progress(stage, self._cases_done, len(self._job.cases), str(self._case or ""))
        reported_at, reported = self._reported
        if progress != reported or time.monotonic() - reported_at > HEARTBEAT_S:
            self._resources.runner.send(progress)
            self._reported = (time.monotonic(), progress)
