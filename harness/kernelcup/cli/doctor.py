"""What this machine can do, shown by judging small entries on it."""

import importlib.metadata
import platform
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernelcup.api import Judge
from kernelcup.cli import flags
from kernelcup.cli.invocation import Invocation, command
from kernelcup.formats.catalog import bundled_tasks, find_named
from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause
from kernelcup.model.options import Options
from kernelcup.model.run import Mode, Run, Verdict
from kernelcup.model.task import Task
from kernelcup.report import text
from kernelcup.report.terminal import Grid
from kernelcup.results.store import Store
from kernelcup.runner.devices import find_devices
from kernelcup.runner.gpus import Device
from kernelcup.runner.self_test import forget_self_tests
from kernelcup.sandbox.folders import cache_folder
from kernelcup.sandbox.weakness import cause_of_weakness

TRIAL_TASK = "rmsnorm_h2048"
ONE_CASE = Options(mode=Mode.BENCHMARK, case=1)
PACKAGES = ("cuda-bindings", "numpy", "nvidia-cutlass-dsl", "cuda-tile", "helion", "tilelang")
REPORT_IT = "If that names nothing that you can change, report a bug with this whole output."
# This follows the task's baseline. It tries a file and a port that the doctor has opened for it.
SANDBOX_TRIAL = """
import contextlib, socket
with contextlib.suppress(OSError), open({path!r}):
    print("reached files")
with contextlib.suppress(OSError), socket.create_connection({address!r}, timeout=1):
    print("reached network")
"""


class Checkup(NamedTuple):
    check: str
    found: str
    cure: str | None = None
    """Only a step that failed has one."""


@command
@flags.device
@flags.store
@flags.json
def doctor(call: Invocation) -> None:
    """Judge two small entries, and show what works, what does not, and what a bug report needs."""
    output, devices = call.output(), find_devices(call.device)
    task = find_named(TRIAL_TASK, [bundled_tasks()])
    forget_self_tests()
    with call.judge(task) as judge:
        trial = _judge_baseline(judge, task)
        findings = [
            *_setting(devices, trial, call.store_path),
            *_steps(judge, task, trial, devices[0].is_gpu),
        ]
    output.terminal.table(Grid(["check", "found"], [(finding.check, finding.found) for finding in findings]))
    failures = {finding.check: finding.cure for finding in findings if finding.cure}
    for check, cure in failures.items():
        output.terminal.line(f"The step `{check}` failed.", "bold red")
        output.terminal.block(cure)
    found = {finding.check: finding.found for finding in findings}
    output.json({"findings": found, "failures": failures, "environment": trial.environment})
    sys.exit(3 if failures else 0)


def _judge_baseline(judge: Judge, task: Task) -> Run:
    assert task.baseline is not None
    with tempfile.NamedTemporaryFile() as file, socket.create_server(("127.0.0.1", 0)) as server:
        trying = SANDBOX_TRIAL.format(path=file.name, address=server.getsockname())
        return judge.run(task.baseline.files[task.baseline.main] + trying, ONE_CASE)


def _setting(devices: list[Device], trial: Run, store_path: Path) -> Iterator[Checkup]:
    yield Checkup("system", platform.platform())
    yield Checkup("devices", "; ".join(map(_describe_device, devices)))
    yield Checkup("interpreter", sys.executable)
    yield from (Checkup(*version) for version in trial.environment.versions.items())
    for name in PACKAGES:
        installed = next(iter(importlib.metadata.distributions(name=name)), None)
        yield Checkup(name, installed.version if installed else "not installed")
    yield Checkup(
        "c++", shutil.which("c++") or "not found: extensions and Triton's launchers cannot be built"
    )
    yield Checkup("nvcc", shutil.which("nvcc") or "not on PATH: CUDA sources need it, or CUDA_HOME")
    yield Checkup("cache", str(cache_folder()))
    yield Checkup("store", _describe_store(store_path))


def _steps(judge: Judge, task: Task, trial: Run, on_gpu: bool) -> Iterator[Checkup]:
    if trial.verdict is not Verdict.ACCEPTED:
        # Without a version, the process that imports torch never became ready.
        importing = f"Check that this works: {sys.executable} -c 'import torch, triton, cuda.bindings.driver'"
        yield _verdict("trial", trial, REPORT_IT if trial.environment.versions else importing)
        return
    yield _verdict("trial", trial, REPORT_IT)
    yield _sandbox(trial)
    yield _timer(trial, on_gpu)
    assert task.starter is not None
    needs = "On a GPU, Triton needs a C compiler and Python's headers, such as Debian's gcc and python3-dev."
    kernel = judge.run(task.starter, ONE_CASE)
    yield _verdict("Triton kernel", kernel, REPORT_IT if kernel.cause == Cause.JUDGE_FAILED else needs)


def _verdict(check: str, run: Run, advice: str) -> Checkup:
    found = f"{run.verdict} in {run.duration_s:.1f} s"
    if run.verdict is Verdict.ACCEPTED:
        return Checkup(check, found)
    # Such a message says what is lacking.
    if run.verdict is Verdict.UNSUPPORTED:
        return Checkup(check, found, run.message)
    return Checkup(check, found, "\n".join(filter(None, [run.message, run.output, advice])))


def _sandbox(trial: Run) -> Checkup:
    missing = trial.environment.missing_protections
    if leaks := [
        kind for kind in ("files", "network") if f"reached {kind}" in trial.output and kind not in missing
    ]:
        cure = f"No folder on PATH, PYTHONPATH or KERNELCUP_READABLE may hold private files. {REPORT_IT}"
        return Checkup("sandbox", f"did not confine {', '.join(leaks)}", cure)
    if missing:
        return Checkup("sandbox", f"cannot confine {', '.join(missing)}: {cause_of_weakness()}")
    return Checkup("sandbox", "files, network, signals and resources are confined")


def _timer(trial: Run, on_gpu: bool) -> Checkup:
    if not on_gpu:
        return Checkup("timer", "the judge's clock. Triton kernels are interpreted: checked, and not timed.")
    if (case := trial.benchmarks[0]).proof == "replay":
        return Checkup("timer", "replay of a recording, outside the entry's process")
    return Checkup(
        "timer", "the judge's clock, which cannot rank short kernels", f"{case.not_replayed}\n{REPORT_IT}"
    )


def _describe_device(device: Device) -> str:
    if device.capability is None:
        return f"{device.name}, no GPU"
    memory = f", {device.memory_bytes / 1e9:.0f} GB" if device.memory_bytes else ""
    card = f"{device.name} (sm_{device.capability[0]}{device.capability[1]}{memory})"
    return f"{card} {device.obstacle}" if device.obstacle else card


def _describe_store(path: Path) -> str:
    try:
        with Store(path) as store:
            return f"{path}, {text.counted(len(store.history()), 'run')}"
    except InputError as error:
        return str(error)
