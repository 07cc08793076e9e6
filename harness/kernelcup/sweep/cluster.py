"""Other machines' devices, through a Dask scheduler. Sources travel with the job, and runs travel back."""

import asyncio
import functools
import logging
import os
import threading
from concurrent.futures import Future, wait
from typing import Any

import pynvml
from distributed import Client, KilledWorker, get_worker, secede
from distributed import TimeoutError as ClusterTimeout
from msgspec.structs import replace

from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause
from kernelcup.protocol.jobs import Progress
from kernelcup.runner.devices import find_devices
from kernelcup.runner.judges import OnProgress
from kernelcup.sweep.pool import Capacity, LocalPool, Order, Timer, settle

RESOURCE = "GPU"
CONNECTING_S = 15
FIRST_WORKER_S = 600
CHECK_S = 1.0
# Dask adds and subtracts shares of a resource, which is exact for parts of a power of two.
RESOURCE_PARTS = 1024


class ClusterPool:
    """Dask tries a job again when its worker is lost. An entry's own failure is a result like any other."""

    def __init__(self, address: str, device: str) -> None:
        if not address.strip():
            raise InputError("The scheduler's address is empty.")
        self._device = device
        self._closed = threading.Event()
        self._sent: dict[Any, Future[Any]] = {}
        try:
            self._client = Client(address, timeout=CONNECTING_S, set_as_default=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"The scheduler at {address} cannot be reached: {error}") from None
        threading.Thread(target=self._say_when_waiting, args=[address], daemon=True).start()
        try:
            capacities, timers = zip(*self._survey(address), strict=True)
        except BaseException:
            self.close()
            raise
        self.timers: set[Timer] = set().union(*timers)
        self._on_gpu = any(capacity.on_gpu for capacity in capacities)
        # A worker holds the entry that it judges and those that it builds. One more waits at the scheduler.
        self._held_by_each: int = min(capacity.width for capacity in capacities) - 1

    @property
    def capacity(self) -> Capacity:
        # The scheduler is asked every time, since workers come and go.
        names, workers = sorted({timer.device for timer in self.timers}), len(self._client.nthreads())
        return Capacity(names, self._on_gpu, workers, (self._held_by_each + 1) * workers + 2)

    def submit(self, order: Order, on_progress: OnProgress) -> Future[Any]:
        # A cluster says nothing more until it has finished.
        on_progress(Progress("waiting"))
        work = functools.partial(_carry_out, order, self._device)
        share = RESOURCE_PARTS // self._held_by_each / RESOURCE_PARTS
        job = self._client.submit(work, resources={RESOURCE: share}, pure=False)
        result = self._sent[job] = Future()
        job.add_done_callback(lambda _: settle(self._sent.pop(job), lambda: _outcome(job, order)))
        result.add_done_callback(lambda _: result.cancelled() and job.cancel())
        return result

    def close(self) -> None:
        self._closed.set()
        for unfinished in list(self._sent.values()):
            unfinished.cancel()
        self._client.close()

    def _say_when_waiting(self, address: str) -> None:
        """Dask keeps a job for as long as it has no worker, which from outside would look like a hang."""
        has_workers = True
        while not self._closed.wait(CHECK_S):
            try:
                workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
            except Exception:
                # A lost scheduler fails the jobs, and those say so.
                continue
            had_workers, has_workers = has_workers, any(RESOURCE in w["resources"] for w in workers)
            if had_workers and not has_workers:
                logging.getLogger(__name__).warning(
                    f"The scheduler at {address} has no workers. Waiting for one to join: "
                    f"dask worker {address} --resources {RESOURCE}=1 --nthreads 1 --no-nanny"
                )

    def _survey(self, address: str) -> list[tuple[Capacity, set[Timer]]]:
        try:
            self._client.wait_for_workers(1, timeout=FIRST_WORKER_S)
        except ClusterTimeout:
            raise InputError(f"No worker has joined the scheduler at {address}.") from None
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        ours = [name for name, worker in workers.items() if RESOURCE in worker["resources"]]
        if not ours or any(workers[name]["resources"][RESOURCE] != 1 for name in ours):
            raise InputError(
                f"Start each worker of {address} with `--resources {RESOURCE}=1`, one for each GPU."
            )
        return list(self._client.run(_capacity_and_timers, self._device, workers=ours).values())


def _outcome(job: Any, order: Order) -> Any:
    try:
        return job.result()
    except KilledWorker:
        message = "Every machine that was given this entry was lost while it judged it."
        return order.unjudged(Cause.MACHINE_FAILED, message)
    except InputError:
        raise
    except BaseException as error:
        name = order.submissions[-1].entry.name if order.submissions else order.task.name
        raise InputError(f"The cluster could not judge {name}: {error!r}") from None


@functools.cache
def _own_pool(choice: str) -> LocalPool:
    """The pool lives as long as the Dask worker, and its processes end when the worker does."""
    device = find_devices(choice)[0]
    # A worker that was given no cores of its own shares the machine's with the other GPUs' workers.
    is_sharing = device.is_gpu and len(os.sched_getaffinity(0)) == os.cpu_count()
    return LocalPool([device], [], devices_in_all=pynvml.nvmlDeviceGetCount() if is_sharing else 1)


async def _capacity_and_timers(device: str) -> tuple[Capacity, set[Timer]]:
    pool = _own_pool(device)
    # This runs in a thread, or the worker would miss its heartbeats while torch is imported.
    return await asyncio.to_thread(lambda: (pool.capacity, pool.timers))


def _carry_out(order: Order, device: str) -> Any:
    worker = get_worker()
    judging = _own_pool(device).submit(replace(order, is_of_many=True), lambda progress: None)
    job = worker.state.tasks[worker.get_current_task()]
    # This frees the worker's one thread for the next entry, which is built while this one is judged.
    secede()
    while not wait([judging], CHECK_S).done:
        if job.state == "cancelled":
            judging.cancel()
    return judging.result()
