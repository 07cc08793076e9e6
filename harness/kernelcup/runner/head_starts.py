"""Starts the processes of the next jobs while the present job leaves the card to others.

Making a CUDA context takes longer than most of a job's other steps, and runs work on the card. So it is done
during the present job's lull: after its timers are calibrated, and before its first case is timed.
"""

import contextlib
from collections.abc import Iterable

from kernelcup.model.failure import Rejection
from kernelcup.runner.crews import Crew, Lineup
from kernelcup.runner.judges import WarmJudges
from kernelcup.runner.processes import Launcher

# Each started crew holds about a gigabyte of the card's memory. One more is only forked.
STARTED_CREWS, FORKED_CREWS = 2, 3


class HeadStarts:
    """A job whose crew has failed here gets a new one, since the fault may have been another entry's."""

    def __init__(self, launcher: Launcher, judges: WarmJudges) -> None:
        self._launcher, self._judges = launcher, judges
        self._crews: list[Crew] = []

    @property
    def context_count(self) -> int:
        return sum(len(crew.processes) for crew in self._crews if crew.has_started)

    def take(self, lineup: Lineup) -> Crew:
        """Gives the crew that is waiting for this job, or else a new one."""
        self._dismiss(crew for crew in self._crews if not crew.is_whole)
        if crew := self._find(lineup):
            self._crews.remove(crew)
        return crew or Crew(self._launcher, lineup)

    def begin(self, coming: list[Lineup]) -> None:
        """Takes the jobs that are expected, the soonest first, and returns without waiting."""
        coming = coming[:FORKED_CREWS]
        self._dismiss(crew for crew in self._crews if crew.lineup not in coming)
        for place, lineup in enumerate(coming):
            with contextlib.suppress(Rejection, OSError):
                if (crew := self._find(lineup)) is None:
                    self._crews.append(crew := Crew(self._launcher, lineup))
                if place < STARTED_CREWS:
                    crew.start()
                    self._judges.expect(lineup.task, lineup.limits)

    def settle(self) -> None:
        """Waits until none of these processes uses the card."""
        for crew in list(self._crews):
            try:
                crew.await_start(check=lambda: None)
            except Rejection:
                self._dismiss([crew])
        self._judges.settle()

    def forget(self, lineup: Lineup) -> None:
        self._dismiss(crew for crew in self._crews if crew.lineup == lineup)

    def close(self) -> None:
        self._dismiss(self._crews)

    def _find(self, lineup: Lineup) -> Crew | None:
        return next((crew for crew in self._crews if crew.lineup == lineup), None)

    def _dismiss(self, crews: Iterable[Crew]) -> None:
        for crew in list(crews):
            self._crews.remove(crew)
            crew.dismiss()
