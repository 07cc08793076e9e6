"""Judging from Python. The command line is a user of this too."""

import atexit
import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace
from typing_extensions import Self

from kernelcup.formats.catalog import find_hinted, find_task
from kernelcup.formats.imports import describe_outside, outside_imports
from kernelcup.formats.kernelbench.problems import read_reference
from kernelcup.formats.submissions import Source, read_source, read_sources, signed
from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause
from kernelcup.model.options import Options
from kernelcup.model.run import Mode, Run, Verdict
from kernelcup.model.submission import Reference, Submission
from kernelcup.model.task import Task
from kernelcup.results.compare import Comparison
from kernelcup.results.database import private_files
from kernelcup.results.soundness import Soundness
from kernelcup.results.store import DEFAULT_PATH, Store
from kernelcup.runner.devices import find_devices
from kernelcup.runner.judges import OnProgress
from kernelcup.sweep.driver import Sweep, TaskChooser, order_with_reference
from kernelcup.sweep.pool import Capacity, LocalPool, Order, Pool, settle

if TYPE_CHECKING:
    import torch

__all__ = ["Cause", "Comparison", "InputError", "Judge", "Mode", "Options", "Run", "Verdict", "check"]

Result = TypeVar("Result")
TaskName = str | Path | Task

DEFAULTS = Options()


class UnsavedRun(InputError):
    """The entry was judged, and the store would not take the run."""

    def __init__(self, cause: InputError, run: Run) -> None:
        super().__init__(f"The run was not saved. {cause}")
        self.run = run


@dataclass
class _Resources:
    """What a judge has opened in one process."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    store: Store | None = None
    pool: Pool | None = None


class Judge:
    """Judges entries of any task, for any thread, and stays warm between them until it is closed.

    An entry's task is the one given with it, else the judge's own, else the one that the entry names.
    """

    def __init__(
        self,
        task: TaskName | None = None,
        *,
        device: str = "auto",
        store: str | Path | None = None,
        tasks: Iterable[str | Path] = (),
        on_progress: OnProgress = lambda progress: None,
        scheduler: str | None = None,
        server: str | None = None,
        private: Iterable[Path] = (),
    ) -> None:
        """`tasks` are folders in which names are looked up, and `private` are files that no entry may read.

        With a `scheduler`, that Dask cluster does the judging. With a `server`, which was started by
        `serve --evaluate`, that one does.
        """
        if server is not None and (not server.strip() or scheduler or device != "auto"):
            raise InputError(
                "`server` takes an address, and no `scheduler` or `device`: the server has its own."
            )
        self._collections = [Path(folder) for folder in ([tasks] if isinstance(tasks, str | Path) else tasks)]
        self._task: Task | None = None
        self._task = self._given(task)
        self._device, self._on_progress = device, on_progress
        self._store_path = Path(store) if store else None
        self._private = list(private)
        self._scheduler, self._address = scheduler, server
        self._resources_by_process: dict[int, _Resources] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels what is unfinished, and ends every process."""
        with (own := self._own).lock:
            pool, store = own.pool, own.store
            own.pool = own.store = None
        if pool:
            pool.close()
        if store:
            store.close()

    @property
    def pool(self) -> Pool:
        """The devices that judge, which are opened on first use."""
        with (own := self._own).lock:
            own.pool = own.pool or self._open_pool(self._scheduler)
            return own.pool

    @property
    def capacity(self) -> Capacity:
        return self.pool.capacity

    def run(
        self,
        source: Source,
        options: Options = DEFAULTS,
        *,
        task: TaskName | None = None,
        reference: str | None = None,
        settings: str = "",
    ) -> Run:
        """In leaderboard mode the run is saved, if there is a store.

        A `reference` is the source of a KernelBench problem, which takes the task's place, with its
        `settings`. Text is then a model's reply, from which the code is taken.
        """
        return _awaited(self.submit(source, options, task=task, reference=reference, settings=settings))

    def submit(
        self,
        source: Source,
        options: Options = DEFAULTS,
        *,
        task: TaskName | None = None,
        reference: str | None = None,
        settings: str = "",
        on_progress: OnProgress | None = None,
    ) -> Future[Run]:
        """Like `run`, without waiting. Cancelling the future stops the entry, even once it has begun."""
        submission = signed(read_source(source, _reference(reference, settings, task)), options.author)
        if submission.reference and task is None:
            order = order_with_reference(submission, options)
        else:
            order = Order.of("run", self._task_of([submission], task), [submission], options)
        if isinstance(order, Run):
            return _finished(order)
        store = self._opened_store() if options.mode is Mode.LEADERBOARD else None
        if submission.unreadable:
            return _saved_when_done(_finished(order.unjudged(Cause.UNREADABLE, submission.unreadable)), store)
        return _saved_when_done(self.pool.submit(order, on_progress or self._on_progress), store)

    def compare(
        self, old: Source, new: Source, options: Options = DEFAULTS, *, task: TaskName | None = None
    ) -> Comparison:
        both = [signed(read_source(source), options.author) for source in (old, new)]
        order = Order.of("compare", self._task_of(both, task), both, replace(options, mode=Mode.BENCHMARK))
        return _minding_imports(_awaited(self.pool.submit(order, self._on_progress)))

    def check_task(self, task: TaskName | None = None, options: Options = DEFAULTS) -> Soundness:
        order = Order.of("check", self._given(task) or find_hinted(None, self._collections), [], options)
        future: Future[Soundness] = self.pool.submit(order, self._on_progress)
        return _awaited(future)

    def sweep(
        self,
        sources: Source | Iterable[Source],
        options: Options = DEFAULTS,
        *,
        task: TaskName | None = None,
        scheduler: str | None = None,
        again: bool = False,
        author_from_folder: bool = False,
    ) -> Generator[Run, None, None]:
        """Yields a run for each entry, in order. A path may also name a folder of entries, or JSON Lines.

        Each run is saved as it finishes. A source that the store knows is judged only if `again`.
        """
        chooser = TaskChooser(self._given(task), self._collections, options)
        submissions = (signed(item, options.author) for item in read_sources(sources, author_from_folder))
        with contextlib.ExitStack() as stack:
            path = self._store_path or Path(stack.enter_context(tempfile.TemporaryDirectory()), "sweep.db")
            store = stack.enter_context(Store(path, writing=True))
            cluster = None if scheduler is None else contextlib.closing(self._open_pool(scheduler))
            pool = stack.enter_context(cluster) if cluster else self.pool
            yield from Sweep(pool, store, again).run(map(chooser.order, submissions))

    @property
    def _own(self) -> _Resources:
        """A forked child has none of its parent's threads, so it opens its own resources. The parent's stay
        referenced and untouched, since closing them here would close them for the parent too.
        """
        return self._resources_by_process.setdefault(os.getpid(), _Resources())

    def _given(self, task: TaskName | None) -> Task | None:
        if task is None:
            return self._task
        return task if isinstance(task, Task) else find_task(task, self._collections)

    def _task_of(self, submissions: list[Submission], task: TaskName | None) -> Task:
        if task is None and (reference := submissions[-1].reference):
            return read_reference(reference)
        hints = [submission.entry.task_hint for submission in reversed(submissions)]
        chosen = self._given(task or submissions[-1].task)
        return chosen or find_hinted(next(filter(None, hints), None), self._collections)

    def _open_pool(self, scheduler: str | None) -> Pool:
        # Each is imported here, so that a local run waits for neither Dask nor an HTTP library.
        if scheduler is not None:
            try:
                from kernelcup.sweep.cluster import ClusterPool
            except ModuleNotFoundError:
                message = "A scheduler needs Dask: install kernelcup with its `cluster` extra."
                raise InputError(message) from None
            return ClusterPool(scheduler, self._device)
        if self._address:
            from kernelcup.sweep.remote import ServerPool

            return ServerPool(self._address)
        stores = [self._store_path, os.environ.get("KERNELCUP_STORE"), DEFAULT_PATH]
        secret_files = [file for store in stores if store for file in private_files(Path(store))]
        devices = find_devices(self._device)
        return LocalPool(devices, secret_files + self._private, len(devices))

    def _opened_store(self) -> Store | None:
        with (own := self._own).lock:
            if own.store is None and self._store_path:
                own.store = Store(self._store_path, writing=True)
            return own.store


def _reference(source: object, settings: str, task: TaskName | None) -> Reference | None:
    if source is None:
        if settings:
            raise InputError(
                "`settings` go with a `reference`. A task's settings follow its name, after `@`."
            )
        return None
    if not isinstance(source, str) or task is not None:
        raise InputError(
            "`reference` takes a problem's source as text, and `task` its path. Give one of them."
        )
    if not isinstance(settings, str):
        raise InputError('The `settings` of a `reference` are text, such as "precision=bf16,mode=eval".')
    return Reference(source, settings)


def check(
    mine: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Callable[..., Any],
    options: Options = DEFAULTS,
    *,
    cases: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    backward: bool | Sequence[str] = False,
    in_place: bool | Sequence[str] = False,
    contiguous_only: bool = False,
    skip: Sequence[str] = (),
    device: "str | torch.device" = "auto",
) -> Run:
    """Checks a function or a module against its reference on every case, and times both.

    `inputs` takes a case's keys and returns the arguments. `cases` is a dict of lists, for every combination,
    or a list of dicts. `backward` and `in_place` may name some inputs, and `skip` takes "ragged", "huge" and
    "probes". The judge stays warm until the program ends.
    """
    from kernelcup.formats.functions.callables import task_and_entry

    if not isinstance(options, Options):
        raise InputError("The fourth argument takes an `Options`. Give the cases by name, as `cases=`.")
    settings = {"backward": backward, "in_place": in_place, "contiguous_only": contiguous_only, "skip": skip}
    task, entry = task_and_entry(mine, reference, inputs, {} if cases is None else cases, **settings)
    unranked = replace(options, mode=Mode.BENCHMARK) if options.mode is Mode.LEADERBOARD else options
    return _warm_judge(str(device)).run(entry, unranked, task=task)


@functools.cache
def _warm_judge(device: str) -> Judge:
    atexit.register((judge := Judge(device=device)).close)
    return judge


def _saved(store: Store | None, run: Run) -> Run:
    try:
        if store:
            store.save(run)
    except InputError as error:
        raise UnsavedRun(error, run) from None
    return run


def _minding_imports(comparison: Comparison) -> Comparison:
    """Two entries that import the same code from outside are "the same" whatever has happened to that."""
    old, new = comparison.old, comparison.new
    if not (
        outside := outside_imports(old.entry) | outside_imports(new.entry, loaded=old.imported + new.imported)
    ):
        return comparison
    note = (
        f"An entry {describe_outside(outside)}. Both ran with its present state, so a change to it does not "
        "show. Name each revision's function as FILE.py:FUNCTION."
    )
    outcome = "inconclusive" if comparison.outcome == "same" else comparison.outcome
    return replace(comparison, outcome=outcome, new=replace(new, notes=(*new.notes, note)))


def _finished(run: Run) -> Future[Run]:
    future: Future[Run] = Future()
    future.set_result(run)
    return future


def _saved_when_done(first: Future[Run], store: Store | None) -> Future[Run]:
    """Cancelling either future cancels the other."""
    second: Future[Run] = Future()

    def go_on(_: object) -> None:
        if first.cancelled():
            second.cancel()
        settle(second, lambda: _saved(store, first.result()))

    first.add_done_callback(go_on)
    second.add_done_callback(lambda _: first.cancel())
    return second


def _awaited(future: Future[Result]) -> Result:
    try:
        return future.result()
    finally:
        # If Ctrl-C ended the wait, this stops the entry too.
        future.cancel()
