"""An entry as the judge sees it. Every call and replay goes through here, and so is fresh and checked."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from kernelcup.correctness.match import Match, worst_accuracy
from kernelcup.judge.clock import Call, clocked_call
from kernelcup.judge.dumps import FailedCall
from kernelcup.judge.problem import Problem
from kernelcup.judge.seeds import Seeds
from kernelcup.judge.transfer import Transfer
from kernelcup.model.failure import Rejection
from kernelcup.model.run import Accuracy, CaseResult, Mismatch
from kernelcup.model.task import Case
from kernelcup.protocol import calls
from kernelcup.protocol.jobs import EntryResult
from kernelcup.protocol.worker_client import WorkerClient
from kernelcup.tensors.poison import looks_like_poison


class Inputs(NamedTuple):
    seed: int
    data: Any


class Candidate:
    def __init__(
        self,
        worker: WorkerClient,
        transfer: Transfer,
        problem: Problem,
        seeds: Seeds,
        on_turn: Callable[["Candidate"], None],
    ) -> None:
        self.worker, self.transfer = worker, transfer
        self.result = EntryResult()
        self.accuracy = Accuracy()
        # A call counts as failed from its start until it has passed, since it may never return.
        self.failed_call: FailedCall | None = None
        self._problem, self._seeds, self._on_turn = problem, seeds, on_turn
        self._draws: Counter[str] = Counter()
        self._calls = 0

    def begin_case(self) -> None:
        self.accuracy, self._calls = Accuracy(), 0
        self._draws.clear()

    def record(self, case: Case, result: CaseResult) -> None:
        (self.result.tests if case.kind == "test" else self.result.benchmarks).append(result)

    def take_turn(self) -> None:
        """What goes wrong from now on is laid at this entry's door."""
        self._on_turn(self)

    def draw(self, case: Case, use: str) -> Inputs:
        """Each use has its own series of seeds, so that a repeated run meets the same inputs in each."""
        self.take_turn()
        bits = self._problem.seed_bits(case.params)
        seed = self._seeds.draw(case.kind, case.number, use, self._draws[use], bits=bits)
        self._draws[use] += 1
        return Inputs(seed, self._problem.generate(case.params, seed, poisoned=case.kind == "test"))

    def check(self, case: Case, inputs: Inputs, output: object) -> Match:
        return self._problem.judge_output(case.params, inputs.seed, inputs.data, output)

    def count(self, match: Match) -> None:
        self.accuracy = worst_accuracy(self.accuracy, match.accuracy)

    def call(self, case: Case, style: calls.Style = "plain") -> Call:
        inputs, is_first = self.draw(case, style), self._calls == 0
        redraw = partial(self._problem.generate, case.params, inputs.seed, poisoned=case.kind == "test")
        self.failed_call = FailedCall(redraw)
        call, output = clocked_call(self.transfer, inputs.data, style, is_first, case.kind == "test")
        remarks = call.returned.remarks
        self.result.stand_in = self.result.stand_in or remarks.stand_in
        self.result.skipped_tuning |= remarks.skipped_tuning
        self.count(match := self.check(case, inputs, output))
        if not match.passed:
            self.failed_call = FailedCall(redraw, has_returned=True, output=output)
            if (launch := remarks.failed_launch) and launch.cause in calls.WORKER_CAUSES:
                raise Rejection(launch.cause, launch.message)
            hint = _likely_cause(case, match.mismatch, self._calls)
            raise Rejection(match.cause, match.message + hint, mismatch=match.mismatch)
        self._calls += 1
        self.failed_call = None
        return call


def _likely_cause(case: Case, mismatch: Mismatch | None, earlier_calls: int) -> str:
    # A benchmark meets poison only by chance, in memory that a test has used.
    worst = mismatch.worst if mismatch and case.kind == "test" else ()
    if any(isinstance(wrong.got, float) and looks_like_poison(wrong.got) for wrong in worst):
        return (
            "\nThat is what a test puts in buffers that are left empty: the entry never wrote these "
            "elements, or added into them without zeroing them."
        )
    if earlier_calls == 0:
        return ""
    if earlier_calls == 1:
        return (
            "\nIt was right on the first call and wrong on the second, which had new inputs: it has probably "
            "cached something that depends on their values or addresses."
        )
    return (
        f"\nIt was right on the first {earlier_calls} calls of this case. Every call has new inputs and is "
        "checked: look for something cached, skipped work, a race, or too little precision."
    )
