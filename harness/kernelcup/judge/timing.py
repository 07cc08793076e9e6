"""Times a job's benchmarks: how each case is timed, how many samples it gets, and what they come to."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from kernelcup.cuda.abilities import speed_of_light
from kernelcup.judge.candidate import Candidate
from kernelcup.judge.clock import end_to_end_us, measure_overhead, whole_call_us
from kernelcup.judge.loops import Loop
from kernelcup.judge.problem import Problem
from kernelcup.judge.replay import NotReplayable, Replay, ReplayerClient
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.run import Accuracy, CaseResult, Verdict
from kernelcup.model.statistics import TICK_US, USUAL_SAMPLES, median_estimate
from kernelcup.model.task import Case, Params
from kernelcup.protocol.jobs import Job, Purpose
from kernelcup.tensors.memory import Memory

StopReason = Literal["precise", "budget"]
Turn = TypeVar("Turn")

# Even the slowest task gets this many samples.
FEWEST_SAMPLES = 3
# An entry may beat the declared floor a few times over, with narrower types or by skipping masked work.
IMPOSSIBLE_SHARE_OF_FLOOR = 1 / 10
SHORTEST_KERNEL_US = 0.1
# CUPTI drops a record now and then, so a profile is the fullest of a few traces.
TRACES = 3
# A loop needs no inputs drawn and checked, so there can be this many in the place of one whole call.
LOOPS_FOR_A_CALL = 3


class Plan(NamedTuple):
    samples: int
    """This many are taken, unless the calls are so slow that `limit_s` runs out."""
    most_samples: int
    precision: float
    """The half-width of the median's interval, relative to the median, at which sampling stops."""
    budget_s: float
    """Past this, a case gets no more than `samples`."""
    end_to_end_samples: int = 5
    limit_s: float = 10.0

    def stop(self, samples_us: Sequence[float], elapsed_s: float) -> StopReason | None:
        if len(samples_us) < self.samples:
            return "budget" if self.is_out_of_time(len(samples_us), elapsed_s) else None
        median = median_estimate(samples_us)
        # Readings are whole nanoseconds, and an interval of two ticks must not miss by a float's rounding.
        half_width_us = round((median.high - median.low) / 2, 4)
        if self.precision and half_width_us <= max(self.precision * median.value, TICK_US):
            return "precise"
        return "budget" if len(samples_us) >= self.most_samples or elapsed_s > self.budget_s else None

    def is_out_of_time(self, count: int, elapsed_s: float) -> bool:
        return count >= min(FEWEST_SAMPLES, self.samples) and elapsed_s > self.limit_s


PLANS: dict[Purpose, Plan] = {
    "score": Plan(USUAL_SAMPLES, most_samples=80, precision=0.005, budget_s=1.0),
    "quick score": Plan(USUAL_SAMPLES, most_samples=20, precision=0.005, budget_s=1.0, end_to_end_samples=3),
    # This one never stops early, so that it reaches whichever call failed in the run that it repeats.
    "repeat": Plan(samples=80, most_samples=80, precision=0.0, budget_s=0.0),
    "baseline": Plan(samples=6, most_samples=48, precision=0.01, budget_s=0.3, end_to_end_samples=2),
    "compare": Plan(samples=30, most_samples=120, precision=0.002, budget_s=3.0, limit_s=20.0),
    "profile": Plan(USUAL_SAMPLES, most_samples=10, precision=0.0, budget_s=0.0, end_to_end_samples=3),
}


class Timing:
    def __init__(
        self,
        job: Job,
        problem: Problem,
        memory: Memory,
        candidates: Sequence[Candidate],
        replayers: Sequence[ReplayerClient],
    ) -> None:
        self.overhead = job.overhead
        self._job, self._problem, self._memory, self._candidates = job, problem, memory, candidates
        self._replayers = dict(zip(candidates, replayers, strict=False))
        self._peak_rates = speed_of_light() if memory.device.type == "cuda" else None

    def calibrate(self) -> None:
        """This must come before any entry is loaded."""
        for replayer in self._replayers.values():
            replayer.calibrate()
        if self._peak_rates and self.overhead is None and not self._problem.task.times_loops:
            self.overhead = measure_overhead(self._candidates[0].transfer)

    def time(self, case: Case) -> None:
        started_s, card, plan = time.monotonic(), self._card(case), PLANS[self._job.purpose]
        end_to_end_us = self._sample_end_to_end(case, plan, started_s)
        field = [self._series(candidate, case, end_to_end_us[candidate]) for candidate in self._candidates]
        stops = sample_until_stopped(field, plan, started_s)
        for candidate, series, stopped in zip(self._candidates, field, stops, strict=True):
            candidate.take_turn()
            result = series.result(case.params, candidate.accuracy, card, stopped, self._job.purpose)
            candidate.record(case, replace(result, timed_on=candidate.probe))
            if self._job.purpose == "profile":
                traces = (candidate.call(case, "traced").returned.trace for _ in range(TRACES))
                candidate.result.profile = max(traces, key=len)

    def _card(self, case: Case) -> "Card":
        if self._peak_rates is None:
            return Card()
        work = self._problem.work(case.params)
        floor_us = speed_of_light(self._problem.input_dtypes(case.params)).floor_us(*work) if work else None
        return Card(floor_us, self._peak_rates.bytes_per_s)

    def _sample_end_to_end(self, case: Case, plan: Plan, started_s: float) -> dict[Candidate, list[float]]:
        """These calls also warm the entry up. Without a GPU they are left out, since every sample is one."""
        times_us: dict[Candidate, list[float]] = {candidate: [] for candidate in self._candidates}
        if self._peak_rates:
            timers = {candidate: self._end_to_end_timer(candidate, case) for candidate in self._candidates}
            rounds = plan.end_to_end_samples * (LOOPS_FOR_A_CALL if self._problem.task.times_loops else 1)
            for turns in in_turns(self._candidates, rounds):
                for candidate in turns:
                    times_us[candidate].append(timers[candidate]())
                if time.monotonic() - started_s > plan.limit_s / 3:
                    break
        return times_us

    def _end_to_end_timer(self, candidate: Candidate, case: Case) -> Callable[[], float]:
        if self._problem.task.times_loops:
            return Loop(candidate, case, on_gpu=True).call_us
        overhead = self.overhead
        assert overhead is not None
        return lambda: end_to_end_us(candidate.call(case), overhead)

    def _clock_timer(self, candidate: Candidate, case: Case) -> Callable[[], float]:
        if self._problem.task.times_loops:
            return Loop(candidate, case, on_gpu=self._peak_rates is not None).call_us
        peak_bytes_per_s = self._peak_rates.bytes_per_s if self._peak_rates else math.inf
        return lambda: whole_call_us(candidate.call(case), peak_bytes_per_s)

    def _series(self, candidate: Candidate, case: Case, end_to_end_us: list[float]) -> "Series":
        """A case is replayed wherever the machine's self-test has shown that it can be."""
        replayer = self._replayers.get(candidate)
        return Series(
            Replay(candidate, case, replayer, self._memory) if replayer else None,
            self._clock_timer(candidate, case),
            end_to_end_us,
            self._job.cannot_replay,
        )


class Card(NamedTuple):
    """What the device allows, on one case."""

    floor_us: float | None = None
    bytes_per_s: float = math.inf

    @property
    def least_us(self) -> float:
        return max(SHORTEST_KERNEL_US, IMPOSSIBLE_SHARE_OF_FLOOR * (self.floor_us or 0.0))


class Series:
    """One entry's samples of one case. If a replay fails, they begin again with whole calls."""

    def __init__(
        self,
        replay: Replay | None,
        whole_call_us: Callable[[], float],
        end_to_end_us: list[float],
        not_replayed: str | None = None,
    ) -> None:
        self.samples_us: list[float] = []
        self._replay, self._whole_call_us = replay, whole_call_us
        self._end_to_end_us, self._not_replayed = end_to_end_us, not_replayed

    def sample(self) -> None:
        try:
            self.samples_us.append(self._replay.time_us() if self._replay else self._whole_call_us())
        except NotReplayable as reason:
            assert self._replay is not None
            self._replay.close()
            self._replay, self._not_replayed, self.samples_us = None, str(reason), []

    def result(
        self,
        params: Params,
        accuracy: Accuracy,
        card: Card,
        stopped: StopReason | None,
        purpose: Purpose = "score",
    ) -> CaseResult:
        own_share = self._replay.own_share() if self._replay and purpose != "baseline" else None
        if self._replay and own_share is not None and purpose == "profile":
            self._replay.read_counters()
        if self._replay:
            self._replay.close()
        median = median_estimate(self.samples_us)
        if median.value < card.least_us:
            message = f"The timer claims {median.value:g} µs, where this card needs {card.least_us:.3g} µs."
            raise Rejection(Cause.IMPOSSIBLE_TIME, message)
        time_us = median.value
        end_to_end_us = self._end_to_end_us or self.samples_us
        is_whole_call = self._not_replayed is not None
        return CaseResult(
            params=params,
            verdict=Verdict.ACCEPTED,
            accuracy=accuracy,
            time_us=time_us,
            interval_us=(max(median.low, card.least_us), median.high),
            proof="replay" if self._replay else "clock",
            not_replayed=self._not_replayed,
            bounded=is_whole_call,
            # Noise in the overhead can push a short call's reading below the device time that it contains.
            end_to_end_us=max(
                median_estimate(end_to_end_us).value, card.least_us if is_whole_call else time_us
            ),
            own_kernel_share=own_share,
            stopped=stopped,
            samples_us=tuple(round(time_us, 3) for time_us in self.samples_us),
            end_to_end_samples_us=tuple(round(time_us, 3) for time_us in end_to_end_us),
            floor_us=card.floor_us,
            traffic_floor_us=1e6 * self._replay.traffic_bytes / card.bytes_per_s if self._replay else None,
            kernels=tuple(self._replay.kernels) if self._replay else (),
        )


def sample_until_stopped(field: Sequence[Series], plan: Plan, started_s: float) -> list[StopReason | None]:
    """Each batch doubles the samples. Asking after every sample would stop on a lucky streak."""

    def elapsed_s() -> float:
        return time.monotonic() - started_s

    while not all(stops := [plan.stop(series.samples_us, elapsed_s()) for series in field]):
        taken = min(len(series.samples_us) for series in field)
        batch = min(max(taken, plan.samples - taken), max(plan.most_samples - taken, 1))
        for number, turns in enumerate(in_turns(field, batch), start=1):
            for series in turns:
                series.sample()
            over_budget = taken >= plan.samples and elapsed_s() > plan.budget_s
            if over_budget or plan.is_out_of_time(taken + number, elapsed_s()):
                break
    return stops


def in_turns(field: Sequence[Turn], rounds: int) -> Iterator[Sequence[Turn]]:
    """A B, B A, A B: neither drift nor going second favours an entry."""
    for number in range(rounds):
        yield field[::-1] if number % 2 else field
