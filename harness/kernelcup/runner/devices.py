"""The machine's devices, as the driver describes them without a CUDA context."""

import contextlib
import functools
import platform
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import pynvml

from kernelcup.model.errors import InputError
from kernelcup.runner.gpus import Device, optional, visible_gpus

# One place for every user and job on the machine, whatever their TMPDIR.
LOCK_FOLDER = Path("/tmp")
SYSTEMS = {"darwin": "macOS", "win32": "Windows"}
THROTTLE_REASONS = {0x4: "power cap", 0x8: "hardware slowdown", 0x20 | 0x40: "heat", 0x80: "power brake"}


def find_devices(choice: str) -> list[Device]:
    """Every device that `auto`, `cpu`, `cuda` or `cuda:N` covers. A single run takes the first."""
    if sys.platform != "linux":
        raise InputError(
            f"Entries are judged only on Linux, and this is {SYSTEMS.get(sys.platform, sys.platform)}. "
            "Use a Linux machine or container, or a contest's server with --server."
        )
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", choice.strip().lower())
    if match is None:
        raise InputError(f"Unknown device '{choice}'. Use auto, cpu, cuda or cuda:N.")
    gpus = [] if match[0] == "cpu" else visible_gpus()
    if match[0] in ("auto", "cpu"):
        return gpus or [Device(_processor_name())]
    chosen = gpus if match[1] is None else gpus[int(match[1]) :][:1]
    if not chosen:
        raise InputError(f"There is no device '{choice}': this machine shows {len(gpus)} NVIDIA GPUs.")
    return chosen


@contextlib.contextmanager
def reserved(device: Device, on_wait: Callable[[], None]) -> Iterator[None]:
    """One run at a time on a GPU. The kernel frees the lock of a runner that is killed."""
    with contextlib.ExitStack() as stack:
        if device.is_gpu:
            lock = filelock.FileLock(LOCK_FOLDER / f"kernelcup-{device.uuid}.lock", mode=0o666)
            while not lock.is_locked:
                try:
                    stack.enter_context(lock.acquire(timeout=0.5))
                except filelock.Timeout:
                    on_wait()
        yield


class Conditions:
    """A GPU's clocks and company, looked at now and then during a run."""

    def __init__(self, device: Device) -> None:
        self._handle = optional(pynvml.nvmlDeviceGetHandleByUUID, device.uuid) if device.uuid else None
        self._sm_mhz: list[int] = []
        self._memory_mhz: list[int] = []
        self._other_processes: list[int] = []
        self._throttling: set[str] = set()

    def look(self, own_processes: int) -> None:
        if self._handle is None:
            return
        with contextlib.suppress(pynvml.NVMLError):
            self._sm_mhz.append(pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM))
            self._memory_mhz.append(pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_MEM))
            reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)
            self._throttling |= {name for bits, name in THROTTLE_REASONS.items() if reasons & bits}
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
            self._other_processes.append(max(0, len(processes) - own_processes))

    def summary(self) -> dict[str, Any]:
        """Fields of an `Environment`."""
        return {
            "sm_clock_mhz": statistics.median_low(self._sm_mhz) if self._sm_mhz else None,
            "memory_clock_mhz": statistics.median_low(self._memory_mhz) if self._memory_mhz else None,
            "throttling": tuple(sorted(self._throttling)),
            "other_processes": max(self._other_processes, default=None),
        }


@functools.cache
def _processor_name() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M)
    return f"CPU ({' '.join(model[1].split()) if model else platform.machine()})"
