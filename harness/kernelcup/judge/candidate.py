"""An entry as the judge sees it. Every call and replay goes through here, and so is fresh and checked."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from kernelcup.correctness.exact import Draw, Question
from kernelcup.correctness.match import Match, worst_accuracy
from kernelcup.correctness.probes import PROBES, UnfitProbe
from kernelcup.judge.clock import ClockedCall, clocked_call
from kernelcup.judge.input_zones import zone_byte
from kernelcup.judge.problem import Problem
from kernelcup.judge.seeds import Seeds
from kernelcup.judge.transfer import Transfer
from kernelcup.model.failure import Cause, Failure, Rejection
from kernelcup.model.run import Accuracy, CaseResult, Verdict
from kernelcup.model.task import Case
from kernelcup.protocol import calls
from kernelcup.protocol.jobs import EntryResult, Job
from kernelcup.protocol.worker_client import WorkerClient
from kernelcup.tensors.inputs import on_host
from kernelcup.tensors.poison import looks_like_poison

# A call that the verdict does not need gets this long. Without its kernels, an entry may wait for ever.
EXTRA_CALL_S = 5.0
# Poison is 61,280 in fp16 and far more in the other floats, so what is computed from it is seldom below this.
HUGE = 1e3
POISON_HINT = (
    "That is what a test puts in buffers that are left empty: the entry never wrote these elements, or added "
    "into them without zeroing them."
)
OVERRUN = (
    "Overrun: the entry reads past an input. It is right only if the memory around its inputs holds zeros. "
    "Mask every load, even one whose values are then multiplied by zero."
)


class RecoverableRejection(Rejection):
    """Comes from the judge's look at a call that has ended in order, so the worker could go on."""


class Objection(NamedTuple):
    """A refusal that the format's own rule does not share, with what had been found until then."""

    failure: Failure
    result: EntryResult


class FailedCall(NamedTuple):
    draw: Draw
    has_returned: bool = False
    output: object = None


class Candidate:
    def __init__(
        self,
        job: Job,
        worker: WorkerClient,
        transfer: Transfer,
        problem: Problem,
        seeds: Seeds,
        on_turn: Callable[["Candidate"], None],
    ) -> None:
        self.worker, self.transfer = worker, transfer
        self.result = EntryResult(used=worker.used)
        self.accuracy = Accuracy()
        self.remarks = calls.Remarks()
        # A call counts as failed from its start until it has passed, since it may never return.
        self.failed_call: FailedCall | None = None
        self.objection: Objection | None = None
        self._job, self._problem, self._seeds, self._on_turn = job, problem, seeds, on_turn
        self._draws: Counter[str] = Counter()
        self._calls = 0
        # Entries that take turns share one reference, which the other may have called.
        self._is_first = len(job.entries) == 1
        self._probe: str | None = None

    def begin_case(self) -> None:
        self.accuracy, self._calls = Accuracy(), 0
        self._draws.clear()
        if self._problem.task.judges_every_case:
            self.worker.start_deadlines()

    def record(self, case: Case, result: CaseResult) -> None:
        if case.kind == "test":
            self.result.tests.append(result)
        else:
            self.result.benchmarks.append(replace(result, peak_memory_bytes=self.remarks.peak_memory_bytes))

    def record_untimed(self, case: Case) -> None:
        self.record(case, CaseResult(params=case.params, verdict=Verdict.ACCEPTED, accuracy=self.accuracy))

    def take_turn(self) -> None:
        """What goes wrong from now on is laid at this entry's door."""
        self._on_turn(self)

    @property
    def probe(self) -> str | None:
        """The probe that calls now get their inputs from."""
        return None if self.objection else self._probe

    @contextlib.contextmanager
    def probing(self, probe: str | None) -> Iterator[None]:
        earlier, self._probe = self._probe, probe
        try:
            yield
        finally:
            self._probe = earlier

    def kinds_of_input(self, case: Case) -> list[str | None]:
        """The task's own inputs, as None, and then each probe that the entry must pass."""
        is_probed = not self.objection and self._job.purpose not in ("baseline", "one call")
        return [None, *(self._problem.survey(case.params).probes if is_probed else ())]

    def ask(self, case: Case, use: str) -> Question:
        """Each use has its own series of seeds, so that a repeated run meets the same inputs in each."""
        self.take_turn()
        use = f"{use} {self.probe}" if self.probe else use
        bits = self._problem.seed_bits(case.params)
        seed = self._seeds.draw(case.kind, case.number, use, self._draws[use], bits=bits)
        self._draws[use] += 1
        is_first, self._is_first = self._is_first, False
        draw = Draw(case.params, seed, case.kind == "test", self.probe)
        return Question(self._problem, draw, is_first=is_first)

    def check(self, question: Question, output: object) -> Match:
        return self._problem.judge(question, output, as_published=self.objection is not None)

    def accepts(self, question: Question, output: object) -> bool:
        return self._problem.accepts(question, output)

    def count(self, question: Question, match: Match) -> None:
        self.accuracy = worst_accuracy(self.accuracy, match.accuracy)
        if (probe := question.draw.probe) is None:
            self.result.as_published &= match.as_published
        elif not match.passed or self.result.probes.get(probe) != "passed":
            self.result.probes[probe] = (
                "skipped" if not question.is_fit else "passed" if match.passed else "failed"
            )

    def call(self, case: Case, style: calls.Style = "plain") -> ClockedCall:
        question = self.ask(case, style)
        self.failed_call = FailedCall(question.draw)
        # After an objection, the entry may be one that reads past its inputs.
        filling = 0 if self.objection else zone_byte(case.number + self._calls)
        call, output = self._call(case, question, style, filling)
        match = self.check(question, output)
        if match.passed:
            inputs = self._problem.check_inputs(
                question.data, lambda: self.transfer.inputs_now(call.prepared)
            )
            match = match if inputs.passed else inputs
        if not match.passed:
            self.failed_call = FailedCall(question.draw, True, on_host(output) if self._job.dumps else None)
            del output
            match = self._explained(case, question, match, filling)
        self.count(question, match)
        if not match.passed:
            failure = Failure(
                match.cause, match.message, case, mismatch=match.mismatch, accuracy=self.accuracy
            )
            self.refuse(failure, is_ours_alone=match.as_published)
        self._calls += 1
        self.failed_call = None
        return call

    def refuse(self, failure: Failure, is_ours_alone: bool) -> None:
        """If only our rules refuse the entry, its job goes on under the format's own, to be comparable."""
        is_ours_alone &= not self._problem.task.judges_every_case
        if not is_ours_alone or not self._job.is_scored or self._job.dumps:
            self.result.as_published &= is_ours_alone
            raise RecoverableRejection(failure.cause, failure.message, mismatch=failure.mismatch)
        self.objection = Objection(failure, copy.deepcopy(self.result))

    def needs_no_kernels(self, case: Case) -> bool:
        """Whether it is right with its interpreted kernels skipped. The worker may not survive this."""
        with contextlib.suppress(Rejection), self.worker.apart(EXTRA_CALL_S):
            for probe in self.kinds_of_input(case):
                with self.probing(probe):
                    question = self.ask(case, "hollow")
                call, output = clocked_call(self.transfer, question.data, "hollow", zone_byte=0)
                if not call.returned.remarks.skipped_kernels or not self.accepts(question, output):
                    return False
            return True
        return False

    def _call(
        self, case: Case, question: Question, style: calls.Style, filling: int
    ) -> tuple[ClockedCall, object]:
        zones = filling if case.kind == "test" else None
        try:
            call, output = clocked_call(self.transfer, question.data, style, self._calls == 0, zones)
        except Rejection as rejection:
            if (probe := question.draw.probe) is None:
                self.result.as_published = False
                raise
            if not question.is_fit:
                raise UnfitProbe(probe) from None
            self.result.probes[probe] = "failed"
            where = f"That was on the probe `{probe}`, where {PROBES[probe].description}."
            rejection.failure = replace(rejection.failure, message=f"{rejection.failure.message}\n{where}")
            raise
        self.remarks = call.returned.remarks
        self.result.stand_in = self.result.stand_in or self.remarks.stand_in
        self.result.skipped_tuning |= self.remarks.skipped_tuning
        return call, output

    def _explained(self, case: Case, question: Question, match: Match, filling: int) -> Match:
        """Looks for what lies behind a wrong answer."""
        if (launch := self.remarks.failed_launch) and launch.cause in calls.WORKER_CAUSES:
            return Match(False, launch.message, match.accuracy, launch.cause)
        mismatch = match.mismatch
        # A benchmark meets poison only by chance, in memory that a test has used.
        worst = [wrong.got for wrong in mismatch.worst] if mismatch and case.kind == "test" else []
        is_poison = any(isinstance(got, float) and looks_like_poison(got) for got in worst)
        is_spoilt = is_poison or any(isinstance(got, str) or abs(got) > HUGE for got in worst)
        if is_spoilt and filling and self._job.purpose != "one call":
            spoilt, clean = (self._again(question.draw, byte) for byte in (filling, 0))
            if clean.passed and not spoilt.passed:
                return Match(False, OVERRUN, clean.accuracy, Cause.OUT_OF_BOUNDS, None, clean.as_published)
        hint = POISON_HINT if is_poison else "" if match.as_published else self._likely_cause(match)
        message = f"{match.message}\n{hint}".rstrip()
        return Match(False, message, match.accuracy, match.cause, mismatch, match.as_published)

    def _again(self, draw: Draw, filling: int) -> Match:
        """Repeats a test's call, with that byte in the memory around its inputs."""
        with contextlib.suppress(Rejection), self.worker.apart():
            question = Question(self._problem, draw)
            return self.check(question, clocked_call(self.transfer, question.data, zone_byte=filling)[1])
        return Match(False)

    def _weight_sums(self) -> list[tuple[int, float]]:
        with contextlib.suppress(Rejection), self.worker.apart(EXTRA_CALL_S):
            self.worker.say(calls.SumWeights())
            return self.worker.expect(calls.WeightSums).sums
        return []

    def _likely_cause(self, match: Match) -> str:
        if self._calls == 0:
            return (
                self._problem.explain_weights(self._weight_sums) if match.cause is Cause.WRONG_VALUES else ""
            )
        if self._calls == 1:
            return (
                "It was right on the first call and wrong on the second, which had new inputs: it has "
                "probably cached something that depends on their values or addresses."
            )
        return (
            f"It was right on the first {self._calls} calls of this case. Every call has new inputs and is "
            "checked: look for something cached, skipped work, a race, or too little precision."
        )
