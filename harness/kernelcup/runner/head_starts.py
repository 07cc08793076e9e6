"""Starts the processes of the next jobs while the present job leaves the card to others.

Making a CUDA context takes longer than most of a job's other steps, and runs work on the card. So it is done
during the present job's lull: after its timers are calibrated, and before its first case is timed.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from kernelcup.judge.seeds import model_seed
from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.options import Request
from kernelcup.protocol import jobs, replays
from kernelcup.runner.baselines import baseline_limits
from kernelcup.runner.crews import Crew, Lineup
from kernelcup.runner.judges import WarmJudges
from kernelcup.runner.processes import Launcher

# Each started crew holds about a gigabyte of the card's memory. One more is only forked.
STARTED_CREWS, FORKED_CREWS = 2, 3

Waiting = Callable[[], list[Request]]
"""Lists the requests that come next."""


class HeadStarts:
    """They decide no verdict. A job whose crew has failed here gets a new one."""

    def __init__(self, launcher: Launcher, judges: WarmJudges, waiting: Waiting | None) -> None:
        """Without `waiting`, nothing is started early."""
        self.can_replay = launcher.device.is_gpu
        self._launcher, self._judges, self._waiting = launcher, judges, waiting
        self._crews: list[Crew] = []

    @property
    def context_count(self) -> int:
        return sum(len(crew.processes) for crew in self._crews if crew.has_started)

    def take(self, lineup: Lineup) -> Crew:
        """Gives the crew that is waiting for this job, or else a new one."""
        self._dismiss(crew for crew in self._crews if not crew.is_whole)
        # A caller's code may have left a thread running, which must not be there while another's is timed.
        self._dismiss(
            crew for crew in self._crews if crew.has_run_a_callers_code and crew.lineup.task != lineup.task
        )
        if crew := self._find(lineup):
            self._crews.remove(crew)
        return crew or Crew(self._launcher, lineup)

    def begin(self, present: Lineup, job: jobs.Job) -> None:
        """Starts the present job's baseline and the waiting requests, and returns without waiting."""
        if self._waiting is None:
            return
        baseline = _baseline_of(present) if job.precedes_baseline else None
        # The present entry would find its build folder taken, and would have to build again.
        digests = [entry.digest for entry in present.entries]
        known = filter(None, [baseline, *map(self._lineup_of, self._waiting())])
        coming = [lineup for lineup in known if lineup.entries[0].digest not in digests][:FORKED_CREWS]
        self._dismiss(crew for crew in self._crews if crew.lineup not in coming)
        for place, lineup in enumerate(coming):
            with contextlib.suppress(Rejection, OSError):
                if (crew := self._find(lineup)) is None:
                    self._crews.append(crew := Crew(self._launcher, lineup))
                if place < STARTED_CREWS:
                    is_warmed_up = lineup is baseline and lineup.task.warms_up_baseline
                    crew.start(warm_up_seed=model_seed(job.seed) if is_warmed_up else None)
                    self._judges.expect(lineup.task, lineup.limits)
        if coming in ([], [baseline]):
            with contextlib.suppress(Rejection, OSError):
                self._judges.expect_another(present.task, present.limits)

    def settle(self) -> None:
        """Waits until none of these processes uses the card."""
        for crew in list(self._crews):
            try:
                crew.await_start(check=lambda: None)
            except Rejection:
                self._dismiss([crew])
        self._judges.settle()

    def may_have_crowded(self, finished: jobs.Finished) -> bool:
        """Whether that job ran short of the card's memory while our idle processes held some."""
        reasons = (case.not_replayed or "" for result in finished.results for case in result.benchmarks)
        is_short = finished.failure and finished.failure.cause in (Cause.GPU_MEMORY, Cause.CASE_TOO_LARGE)
        has_company = self._waiting is not None and (self.context_count > 0 or len(self._judges) > 1)
        return has_company and bool(is_short or any(replays.NO_ROOM in text for text in reasons))

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self.close()
        self._judges.close()
        waiting, self._waiting = self._waiting, None
        try:
            yield
        finally:
            self._waiting = waiting

    def forget(self, request: Request) -> None:
        """Ends what was started for a request, if it has not been used."""
        self._dismiss(crew for crew in self._crews if crew.lineup == self._lineup_of(request))

    def close(self) -> None:
        self._dismiss(self._crews)

    def _lineup_of(self, request: Request) -> Lineup | None:
        task, submission, choices, limits = request
        # A variable can make the driver load an entry's code, which must not run before the entry's turn.
        if task.unsupported or choices.variables:
            return None
        try:
            cases = choices.cases(task, self._launcher.device.is_gpu)
        except InputError:
            return None
        is_timed = any(case.kind == "benchmark" for case in cases)
        return Lineup(task, [submission.entry], {}, limits, is_timed and self.can_replay)

    def _find(self, lineup: Lineup) -> Crew | None:
        return next((crew for crew in self._crews if crew.lineup == lineup), None)

    def _dismiss(self, crews: Iterable[Crew]) -> None:
        for crew in list(crews):
            self._crews.remove(crew)
            crew.dismiss()


def _baseline_of(present: Lineup) -> Lineup:
    task = present.task
    assert task.baseline is not None
    return Lineup(task, [task.baseline], {}, baseline_limits(task, present.limits), present.is_replayed)
