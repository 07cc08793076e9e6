"""Times a job's benchmarks, with the meters that its device and its method call for."""

import math
import time
from collections.abc import Sequence
from functools import partial

from kernelcup.cuda.abilities import speed_of_light, timer_tick_us
from kernelcup.judge.candidate import Candidate
from kernelcup.judge.meters.meter import Meter
from kernelcup.judge.meters.replay import ReplayMeter
from kernelcup.judge.meters.whole_call import WholeCallMeter
from kernelcup.judge.meters.worker_timer import WorkerTimerMeter
from kernelcup.judge.overhead import end_to_end_us, measure_overhead
from kernelcup.judge.problem import Problem
from kernelcup.judge.replayer_client import ReplayerClient
from kernelcup.judge.sampling import Card, Series, in_turns, sample_until_stopped
from kernelcup.judge.stopping import PLANS
from kernelcup.model.task import Case
from kernelcup.protocol import calls
from kernelcup.protocol.jobs import Job
from kernelcup.tensors.memory import Memory


class Timing:
    def __init__(
        self,
        job: Job,
        problem: Problem,
        memory: Memory,
        candidates: Sequence[Candidate],
        replayers: Sequence[ReplayerClient],
    ) -> None:
        self.method, self.overhead = job.method, job.overhead
        self._purpose, self._plan = job.purpose, PLANS[job.purpose]
        self._problem, self._memory, self._candidates = problem, memory, candidates
        self._replayers = dict(zip(candidates, replayers, strict=False))
        self._light = speed_of_light() if memory.device.type == "cuda" else None

    def calibrate(self) -> None:
        """Before any entry is loaded."""
        for replayer in self._replayers.values():
            replayer.await_start()
        if self._light and self.overhead is None:
            self.overhead = measure_overhead(self._candidates[0].transfer)

    def time(self, case: Case) -> None:
        started_s, card = time.monotonic(), self._card(case)
        end_to_end_us = self._sample_end_to_end(case, started_s)
        field = [
            Series(
                self._meter(candidate, case),
                partial(self._whole_call, candidate, case),
                end_to_end_us[candidate],
            )
            for candidate in self._candidates
        ]
        stops = sample_until_stopped(field, self._plan, started_s)
        for candidate, series, stopped in zip(self._candidates, field, stops, strict=True):
            candidate.take_turn()
            candidate.record(case, series.result(case.params, candidate.accuracy, card, stopped))
            if self._purpose == "profile" and self.method == "clock":
                candidate.call(case, "gated")
                candidate.worker.say(calls.Collect(with_activities=True))
                candidate.result.profile = candidate.worker.expect(calls.Readings).activities

    def _card(self, case: Case) -> Card:
        if self._light is None:
            return Card()
        work = self._problem.work(case.params)
        return Card(self._light.floor_us(*work) if work else None, timer_tick_us())

    def _sample_end_to_end(self, case: Case, started_s: float) -> dict[Candidate, list[float]]:
        """These calls also warm the entry up. Without a GPU, every sample is one."""
        times_us: dict[Candidate, list[float]] = {candidate: [] for candidate in self._candidates}
        if self.overhead:
            for turns in in_turns(self._candidates, self._plan.end_to_end_samples):
                for candidate in turns:
                    times_us[candidate].append(end_to_end_us(candidate.call(case), self.overhead))
                if time.monotonic() - started_s > self._plan.limit_s / 3:
                    break
        return times_us

    def _meter(self, candidate: Candidate, case: Case) -> Meter:
        if self.method == "replay":
            apportion = self._purpose != "baseline"
            return ReplayMeter(candidate, case, self._replayers[candidate], self._memory, apportion)
        if self.method == "clock":
            return self._whole_call(candidate, case)
        return WorkerTimerMeter(candidate, case, profile=self._purpose == "profile")

    def _whole_call(self, candidate: Candidate, case: Case) -> Meter:
        return WholeCallMeter(candidate, case, self._light.bytes_per_s if self._light else math.inf)
