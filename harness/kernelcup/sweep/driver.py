"""Gives each entry its task, feeds a pool, saves each result as it finishes, and gives them in order."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from kernelcup.formats.catalog import find_hinted, find_task
from kernelcup.formats.kernelbench.names import task_hint_in
from kernelcup.formats.kernelbench.problems import read_reference
from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause, Failure
from kernelcup.model.options import Options, Request
from kernelcup.model.run import Run
from kernelcup.model.submission import Submission
from kernelcup.model.task import Task
from kernelcup.results.scoring import lent_run, unjudged_run
from kernelcup.results.store import Store
from kernelcup.sweep.pool import Order, Pool
from kernelcup.sweep.reuse import KnownRuns

KEPT_TASKS = 1024

JobKey = tuple[str, str, str]
"""Entries that share a task's name, its version and their own digest are judged only once."""


class TaskChooser:
    """A line's own `reference` or `task` decides, else the sweep's, else the entry's directive."""

    def __init__(self, given: Task | None, collections: Sequence[Path], options: Options) -> None:
        self._given, self._collections, self._options = given, collections, options
        self._find = functools.lru_cache(KEPT_TASKS)(self._look_up)

    def order(self, submission: Submission) -> Order | Run:
        """Gives a failed run for an entry whose task is not found, so that the sweep goes on."""
        if submission.reference:
            return order_with_reference(submission, self._options)
        named = submission.task
        if self._given and (named is None or named.casefold() == self._given.name.casefold()):
            return Order.of("run", self._given, [submission], self._options)
        # A sample that cannot be read still counts against its problem.
        hint = submission.entry.task_hint or task_hint_in(submission.entry.name)
        task = self._find(named, None if named else hint)
        if isinstance(task, Task):
            return Order.of("run", task, [submission], self._options)
        failure = Failure(Cause.UNREADABLE, submission.unreadable) if submission.unreadable else task
        return unjudged_run(submission, self._options.choices, failure, named or hint or "", version="")

    def _look_up(self, named: str | None, hint: str | None) -> Task | Failure:
        try:
            return find_task(named, self._collections) if named else find_hinted(hint, self._collections)
        except InputError as error:
            return Failure(Cause.UNKNOWN_TASK, str(error))


def order_with_reference(submission: Submission, options: Options) -> Order | Run:
    """Gives a failed run for a reference that cannot be read, so that one bad row does not end a training."""
    assert submission.reference is not None
    try:
        return Order.of("run", read_reference(submission.reference), [submission], options)
    except InputError as error:
        return unjudged_run(submission, options.choices, Failure(Cause.UNKNOWN_TASK, str(error)), "", "")


@dataclass
class Place:
    """An entry's place in the order. Once its run is saved, only the id of that stays in memory."""

    result: Run | str | None = None


class Sweep:
    def __init__(self, pool: Pool, store: Store, again: bool) -> None:
        """With `again`, earlier runs are not reused."""
        self._pool, self._store = pool, store
        self._known = KnownRuns(store, pool.timers, again)
        self._places: deque[Place] = deque()
        self._judging: dict[Future[Run], JobKey] = {}
        self._waiting: dict[JobKey, list[tuple[Request, Place]]] = {}

    def run(self, items: Iterable[Order | Run]) -> Iterator[Run]:
        """Yields a run for each item. An item that is already a run found no task, and is not saved."""
        try:
            for item in items:
                self._places.append(Place(item) if isinstance(item, Run) else self._admit(item))
                self._collect(block=len(self._judging) >= self._pool.capacity.width)
                yield from self._in_order()
            while self._judging:
                self._collect(block=True)
                yield from self._in_order()
        finally:
            for future in self._judging:
                future.cancel()

    def _admit(self, order: Order) -> Place:
        task, submission, _, _ = request = order.requests[0]
        if run_id := self._known.reuse(request):
            return Place(run_id)
        if submission.unreadable:
            return Place(self._known.keep(order.unjudged(Cause.UNREADABLE, submission.unreadable), request))
        if (key := (task.name, task.version, submission.entry.digest)) not in self._waiting:
            self._judging[self._pool.submit(replace(order, is_of_many=True), lambda progress: None)] = key
        self._waiting.setdefault(key, []).append((request, place := Place()))
        return place

    def _collect(self, block: bool) -> None:
        done, _ = wait(self._judging, timeout=None if block else 0, return_when=FIRST_COMPLETED)
        for future in done:
            run = future.result()
            (request, place), *twins = self._waiting.pop(self._judging.pop(future))
            place.result = self._known.keep(run, request)
            for request, place in twins:
                place.result = self._known.keep(lent_run(run, request.submission, request.choices), request)

    def _in_order(self) -> Iterator[Run]:
        while self._places and (result := self._places[0].result):
            self._places.popleft()
            yield result if isinstance(result, Run) else self._store.load(result)
