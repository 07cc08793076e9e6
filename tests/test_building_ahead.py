"""Waiting entries are built on spare cores, here and on a cluster's workers."""

import contextlib
from concurrent.futures import Future

import pytest

from kernelbench_support import problem
from kernelcup.formats.catalog import find_task
from kernelcup.formats.submissions import read_source
from kernelcup.model.options import Options, Request
from kernelcup.protocol import jobs
from kernelcup.runner.devices import find_devices
from kernelcup.runner.executor import Executor
from kernelcup.runner.judges import Caller
from kernelcup.runner.judging import judge_one
from kernelcup.runner.prebuilds import prebuild
from kernelcup.runner.processes import Launcher
from kernelcup.sandbox.folders import cache_folder
from kernelcup.sweep.pool import Capacity, Order
from support import BLEND, make_run, wait_until

BUILDS_IN_ITS_CALL = """
import os
from torch.utils.cpp_extension import load_inline

class ModelNew(Model):
    def forward(self, x):
        assert x.is_cuda and x.shape == (10**12, 16)
        load_inline("built_ahead", "int unused;", is_python_module=False, no_implicit_headers=True)
        os.abort()
"""
FAILS_TO_BUILD = """
from torch.utils.cpp_extension import load_inline
load_inline("broken", "int f() { return mistyped; }", extra_ldflags=["-lm"], no_implicit_headers=True)
"""
CALLER = Caller(lambda progress: None, lambda: False)


def request_for(source, task):
    return Request(find_task(task), read_source(source), Options().choices, Options().limits)


@pytest.fixture(scope="module")
def launcher():
    """The processor, with a GPU's architecture to build for."""
    with contextlib.closing(Launcher(find_devices("cpu")[0]._replace(capability=(9, 0)), [])) as launcher:
        yield launcher


def kept(pattern):
    return [path for mark in cache_folder().glob("builds/*/sound") for path in mark.parent.rglob(pattern)]


def test_a_kernelbench_entry_is_built_without_memory_and_a_crash_afterwards_loses_nothing(launcher):
    task = problem(layer="nn.Linear(10**6, 10**6)", inputs="torch.rand(10**12, 16)")
    prebuild(request_for(BUILDS_IN_ITS_CALL, task), jobs.Outlined([]), launcher, CALLER)
    assert kept("built_ahead.so")


def test_a_compilers_error_is_met_once_and_reported_by_the_real_run(launcher):
    request = request_for(FAILS_TO_BUILD, BLEND)
    prebuild(request, jobs.Outlined([]), launcher, CALLER)
    (note,) = kept("*.error")
    note.write_text(note.read_text().replace("mistyped", "remembered"))
    with contextlib.closing(Executor(launcher)) as executor:
        run = judge_one(request, executor, CALLER)
    assert run.cause == "build_failed" and "remembered" in run.headline and not note.exists()


class HeldQueue:
    """A GPU's queue with two spare cores, whose entries finish when the test says so."""

    capacity = Capacity(["Some GPU"], on_gpu=True, device_count=1, width=4)
    timers = frozenset()

    def __init__(self):
        self.futures = []

    def submit(self, order, on_progress):
        self.futures.append(future := Future())
        return future


def test_a_cluster_worker_holds_an_entry_for_each_spare_core_and_drops_them_with_the_sweep(monkeypatch):
    distributed = pytest.importorskip("distributed")
    from kernelcup.sweep import cluster

    queue = HeldQueue()
    monkeypatch.setattr(cluster, "_own_pool", lambda device: queue)
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        resources={"GPU": 1},
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    ) as local:
        pool = cluster.ClusterPool(local.scheduler_address, "cpu")
        order = Order.of("run", find_task(BLEND), [read_source("pass")], Options())
        results = [pool.submit(order, lambda progress: None) for _ in range(4)]
        wait_until(lambda: len(queue.futures) == 3 and local.workers[0].state.constrained)
        queue.futures[0].set_result(make_run())
        wait_until(lambda: len(queue.futures) == 4 and any(result.done() for result in results))
        pool.close()
        wait_until(lambda: all(future.cancelled() for future in queue.futures[1:]))
