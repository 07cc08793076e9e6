"""Times whole calls in loops, so that handing tensors over adds nothing to them.

Each call waits for the GPU before the next begins, and so holds the host's time and the kernels' both. The
calls repeat one set of inputs and are not checked, so no board rests on this.
"""

import math
import time

from kernelcup.judge.candidate import Candidate
from kernelcup.model.task import Case
from kernelcup.protocol import calls

# The two messages around a loop take some tens of microseconds, which is under 1% of this.
LOOP_US = 5000.0
SPIN_S = 0.1


class Loop:
    """Once it has begun, no other call of that entry may come between its samples."""

    def __init__(self, candidate: Candidate, case: Case, on_gpu: bool) -> None:
        self._candidate, self._case = candidate, case
        self._spin_s = SPIN_S if on_gpu else 0.0
        self._count = 0

    def call_us(self) -> float:
        """The mean of one loop."""
        if not self._count:
            self._candidate.call(self._case, "kept")
            self._count = 1
            # The first calls are slow, so the count is found in steps, which also warm the entry up.
            while (mean_us := self._run()) * self._count < 0.8 * LOOP_US:
                self._count = math.ceil(LOOP_US / mean_us)
        return self._run()

    def _run(self) -> float:
        self._candidate.take_turn()
        started_ns = time.perf_counter_ns()
        self._candidate.worker.say(calls.Repeat(self._count))
        self._candidate.worker.expect(calls.Repeated, spin_s=self._spin_s)
        return (time.perf_counter_ns() - started_ns) / 1000 / self._count
