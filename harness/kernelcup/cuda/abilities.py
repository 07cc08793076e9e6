"""What a card and its driver can do, and how fast."""

from typing import NamedTuple

import torch

from kernelcup.cuda.driver import call, cuda
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.statistics import TICK_US

HOPPER = (9, 0)
OLD_TICK_US = 1.024
SHARING = ("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED", "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED")
# Dense fp16 tensor-core operations with fp32 sums, for each multiprocessor and cycle, by compute capability.
FLOPS_PER_CYCLE = {
    (7, 0): 1024,
    (7, 5): 1024,
    (8, 0): 2048,
    (8, 6): 1024,
    (8, 7): 2048,
    (8, 9): 1024,
    (9, 0): 4096,
    (10, 0): 8192,
    (10, 3): 8192,
    (11, 0): 8192,
    (12, 0): 1024,
    (12, 1): 1024,
}
# A GeForce reaches that rate only with fp16 sums. An RTX 4090 does 165 TFLOPS, where its chip could do 330.
GEFORCE_SHARE = 0.5


def attribute(name: str) -> int:
    which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(cuda.cuDeviceGetAttribute, which, 0))


def timer_tick_us() -> float:
    """The step of the card's global timer."""
    capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    return TICK_US if capability >= HOPPER else OLD_TICK_US


def require_shared_memory() -> None:
    call(cuda.cuInit, 0)
    if not all(map(attribute, SHARING)):
        raise Rejection(
            Cause.MISSING_HARDWARE,
            "This GPU's driver cannot share memory between processes by file descriptor, which is how an "
            "entry gets its inputs. Some virtual machines lack that. --device cpu still works.",
        )


class SpeedOfLight(NamedTuple):
    """The card's peak rates, which give the least time in which it could do some work."""

    bytes_per_s: float
    flops_per_s: float
    """It is infinite for a card that the table lacks, which leaves the memory as the only limit."""

    def floor_us(self, flops: float, nbytes: float) -> float:
        return 1e6 * max(flops / self.flops_per_s, nbytes / self.bytes_per_s)


def speed_of_light() -> SpeedOfLight:
    # Clock rates are in kHz, and memory transfers twice a cycle.
    bytes_per_s = 2e3 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    cycles_per_s = 1e3 * attribute("CLOCK_RATE") * attribute("MULTIPROCESSOR_COUNT")
    per_cycle = FLOPS_PER_CYCLE.get(torch.cuda.get_device_capability(), float("inf"))
    if "GeForce" in torch.cuda.get_device_name():
        per_cycle *= GEFORCE_SHARE
    return SpeedOfLight(bytes_per_s or float("inf"), cycles_per_s * per_cycle)
