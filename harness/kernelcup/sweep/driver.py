"""Feeds a pool, saves each result as it finishes, and gives the results in order."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from kernelcup.model.options import Request
from kernelcup.model.run import Run
from kernelcup.results.scoring import lent_run
from kernelcup.results.store import Store
from kernelcup.sweep.pool import Pool
from kernelcup.sweep.requests import unreadable_run
from kernelcup.sweep.reuse import KnownRuns

JobKey = tuple[str, str, str]
"""Entries that share a task's name, its version and their own digest are judged only once."""


@dataclass
class Place:
    """An entry's place in the order. Once it is judged, only its run's id stays in memory."""

    run_id: str | None = None
    without_task: Run | None = None


class Sweep:
    def __init__(self, pool: Pool, store: Store, again: bool) -> None:
        """With `again`, earlier runs are not reused."""
        self._pool, self._store = pool, store
        self._known = KnownRuns(store, pool.timers, again)
        self._places: deque[Place] = deque()
        self._judging: dict[Future[Run], JobKey] = {}
        self._waiting: dict[JobKey, list[tuple[Request, Place]]] = {}

    def run(self, items: Iterable[Request | Run]) -> Iterator[Run]:
        """Yields a run for each item. An item that is already a run found no task, and is not saved."""
        try:
            for item in items:
                self._admit(item)
                self._collect(block=len(self._judging) >= self._pool.width)
                yield from self._in_order()
            while self._judging:
                self._collect(block=True)
                yield from self._in_order()
        finally:
            for future in self._judging:
                future.cancel()

    def _admit(self, item: Request | Run) -> None:
        self._places.append(place := Place())
        if isinstance(item, Run):
            place.without_task = item
            return
        task, submission, _, _ = item
        if run_id := self._known.reuse(item):
            place.run_id = run_id
        elif submission.unreadable:
            place.run_id = self._known.keep(unreadable_run(item), item)
        else:
            if (key := (task.name, task.version, submission.entry.digest)) not in self._waiting:
                self._judging[self._pool.submit(item)] = key
            self._waiting.setdefault(key, []).append((item, place))

    def _collect(self, block: bool) -> None:
        done, _ = wait(self._judging, timeout=None if block else 0, return_when=FIRST_COMPLETED)
        for future in done:
            run = future.result()
            (request, place), *twins = self._waiting.pop(self._judging.pop(future))
            place.run_id = self._known.keep(run, request)
            for request, place in twins:
                place.run_id = self._known.keep(lent_run(run, request.submission, request.choices), request)

    def _in_order(self) -> Iterator[Run]:
        while self._places and (done := self._places[0].run_id or self._places[0].without_task):
            self._places.popleft()
            yield done if isinstance(done, Run) else self._store.load(done)
