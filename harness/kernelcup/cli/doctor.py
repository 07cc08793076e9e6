"""What this machine can do."""

import shutil
import sys
from pathlib import Path

import click

from kernelcup.api import Judge
from kernelcup.cli import flags
from kernelcup.cli.output import Output
from kernelcup.formats.catalog import bundled_tasks, find_named
from kernelcup.model.errors import InputError
from kernelcup.model.options import Options
from kernelcup.model.run import Mode, Run, Verdict
from kernelcup.report import text
from kernelcup.report.terminal import Grid, judging_progress
from kernelcup.results.store import Store
from kernelcup.runner.devices import Device, find_devices
from kernelcup.sandbox.folders import cache_folder
from kernelcup.sandbox.weakness import cause_of_weakness

TRIAL_TASK = "rmsnorm_h2048"


@click.command()
@flags.device
@flags.store
@flags.json
def doctor(device: str, store_path: Path, json_path: Path | None) -> None:
    """Judge one small case, and show the devices, tools and protections that were found."""
    output, devices = Output(json_path), find_devices(device)
    task = find_named(TRIAL_TASK, [bundled_tasks()])
    assert task.baseline is not None
    with judging_progress() as show, Judge(task, device=device, store=store_path, on_progress=show) as judge:
        trial = judge.run(task.baseline, Options(mode=Mode.BENCHMARK, case=1))
    findings = {
        "devices": "; ".join(map(_describe_device, devices)),
        **trial.environment.versions,
        "c++": shutil.which("c++") or "not found: extensions and Triton's launchers cannot be built",
        "nvcc": shutil.which("nvcc") or "not on PATH: CUDA sources need it, or CUDA_HOME",
        "timer": _describe_timer(trial),
        "sandbox": _describe_sandbox(trial),
        "cache": str(cache_folder()),
        "store": _describe_store(store_path),
        "trial": f"{trial.verdict} in {trial.duration_s:.1f} s",
    }
    output.terminal.table(Grid(["check", "found"], list(findings.items())))
    output.terminal.block(trial.message)
    output.json({"findings": findings, "environment": trial.environment})
    sys.exit(0 if trial.verdict is Verdict.ACCEPTED else 3)


def _describe_device(device: Device) -> str:
    if device.capability is None:
        return f"{device.name}, no GPU"
    memory = f", {device.memory_bytes / 1e9:.0f} GB" if device.memory_bytes else ""
    card = f"{device.name} (sm_{device.capability[0]}{device.capability[1]}{memory})"
    return f"{card} {device.obstacle}" if device.obstacle else card


def _describe_timer(trial: Run) -> str:
    if trial.score_us is None:
        return "-"
    if trial.benchmarks[0].proof == "replay":
        return "replay of a recording, outside the entry's process"
    without_gpu = "Triton kernels are interpreted: checked, and not timed."
    return f"the judge's clock. {trial.benchmarks[0].not_replayed or without_gpu}"


def _describe_sandbox(trial: Run) -> str:
    if not trial.environment.versions.get("torch"):
        return "-"
    if missing := trial.environment.missing_protections:
        return f"cannot confine {', '.join(missing)}: {cause_of_weakness()}"
    return "files, network, signals and resources are confined"


def _describe_store(path: Path) -> str:
    try:
        with Store(path) as store:
            return f"{path}, {text.counted(len(store.history()), 'run')}"
    except InputError as error:
        return str(error)
