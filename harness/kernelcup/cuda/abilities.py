"""What a card and its driver can do, and how fast."""

import functools
from collections.abc import Collection
from typing import NamedTuple

import torch

from kernelcup.cuda.driver import call, cuda
from kernelcup.model.failure import Cause, Rejection

HOPPER_MAJOR = 9
# These are the first drivers to support each major release of CUDA.
FIRST_DRIVERS = {12: 525, 13: 580}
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
# FP8 doubles the rate from Ada on. Blackwell multiplies it by so much in FP4, which a GeForce does in full.
FIRST_FP8_CAPABILITY = (8, 9)
FP4_FACTORS = {(10, 0): 4, (10, 3): 6, (11, 0): 4, (12, 0): 4, (12, 1): 4}


@functools.cache
def attribute(name: str) -> int:
    """It is remembered, since asking for a clock rate takes most of a millisecond."""
    which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(cuda.cuDeviceGetAttribute, which, 0))


def has_coarse_timer() -> bool:
    """Whether the card's global timer ticks in 1.024 µs, rather than in 32 ns."""
    return attribute("COMPUTE_CAPABILITY_MAJOR") < HOPPER_MAJOR


def require_usable_gpu() -> None:
    """Refuses a machine on which torch cannot use the GPU, or on which processes cannot share its memory."""
    if not torch.cuda.is_available():
        raise Rejection(Cause.MISSING_SOFTWARE, f"{_why_torch_has_no_gpu()} --device cpu works as it is.")
    call(cuda.cuInit, 0)
    if not all(map(attribute, SHARING)):
        raise Rejection(
            Cause.MISSING_HARDWARE,
            "This GPU's driver cannot share memory between processes by file descriptor, which is how an "
            "entry gets its inputs. Some virtual machines lack that. --device cpu still works.",
        )


def _why_torch_has_no_gpu() -> str:
    name = f"torch {torch.__version__}"
    if not torch.version.cuda:
        return f"{name} was built without CUDA. Install a CUDA build of it."
    try:
        supported, needed = call(cuda.cuDriverGetVersion) // 1000, int(torch.version.cuda.partition(".")[0])
        if supported >= needed:
            call(cuda.cuInit, 0)
            return f"{name} cannot use this GPU."
    except RuntimeError as error:
        return f"NVIDIA's driver does not start: {error}."
    driver = f"driver {FIRST_DRIVERS[needed]} or newer" if needed in FIRST_DRIVERS else "a newer driver"
    return (
        f"NVIDIA's driver is too old for {name}: it supports CUDA {supported}, and torch was built for CUDA "
        f"{needed}. Install {driver}, or a build of torch for CUDA {supported}."
    )


class SpeedOfLight(NamedTuple):
    """The card's peak rates, which give the least time in which it could do some work."""

    bytes_per_s: float
    flops_per_s: float
    """It is infinite for a card that the table lacks, which leaves the memory as the only limit."""

    def floor_us(self, flops: float, nbytes: float) -> float:
        return 1e6 * max(flops / self.flops_per_s, nbytes / self.bytes_per_s)


def speed_of_light(dtypes: Collection[torch.dtype] = ()) -> SpeedOfLight:
    """The rate of operations is that of the narrowest of the inputs' `dtypes`, and at least that of fp16."""
    # Clock rates are in kHz, and memory transfers twice a cycle.
    bytes_per_s = 2e3 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    cycles_per_s = 1e3 * attribute("CLOCK_RATE") * attribute("MULTIPROCESSOR_COUNT")
    capability = torch.cuda.get_device_capability()
    factor = GEFORCE_SHARE if "GeForce" in torch.cuda.get_device_name() else 1
    if torch.float4_e2m1fn_x2 in dtypes:
        # An older card has to decode FP4 to fp16.
        factor = FP4_FACTORS.get(capability, factor)
    elif capability >= FIRST_FP8_CAPABILITY and {torch.float8_e4m3fn, torch.float8_e5m2}.intersection(dtypes):
        factor *= 2
    per_cycle = factor * FLOPS_PER_CYCLE.get(capability, float("inf"))
    return SpeedOfLight(bytes_per_s or float("inf"), cycles_per_s * per_cycle)
