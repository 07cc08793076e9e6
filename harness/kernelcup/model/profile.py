"""What one call launched."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

Nanoseconds = Annotated[int, Meta(ge=0, lt=(1 << 63) - 1)]


class Launch(Struct, frozen=True):
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    registers: int
    """Each thread has this many."""
    shared_bytes: int


class Activity(Struct, frozen=True):
    """A kernel, copy or fill on the GPU. Without a GPU, one of torch's operators."""

    name: str
    start_ns: Nanoseconds
    end_ns: Nanoseconds
    stream: int
    launch: Launch | None = None


class KernelTotal(Struct):
    """The activities of one name."""

    name: str
    count: int = 0
    time_us: float = 0.0
    gap_us: float = 0.0
    """How long the device stood idle just before them."""
    grid: tuple[int, int, int] | None = None
    """This and the next three are those of the first launch."""
    block: tuple[int, int, int] | None = None
    registers: int | None = None
    shared_bytes: int | None = None


class Counters(Struct, frozen=True):
    """What the hardware counted while a kernel ran, each as a share of the card's peak."""

    memory_bandwidth: float
    instruction_issue: float
    tensor_cores: float
    achieved_occupancy: float


class KernelUse(Struct, frozen=True, kw_only=True):
    """What one kernel takes of the card in a replay. All after its time is about its longest launch."""

    name: str
    is_own: bool
    count: int
    time_us: float
    """This adds up all of its launches, each timed alone."""
    blocks: int
    threads: int
    """Each block has this many."""
    registers: int
    local_bytes: int
    """Each thread has this much. It holds spills, and arrays that are indexed at run time."""
    shared_bytes: int
    occupancy: float | None
    """The share of a multiprocessor's warps that its blocks can fill."""
    waves: float | None
    """How many times its blocks fill the card."""
    counters: Counters | None = None
    """These are read only in profile mode."""


class Profile(Struct, frozen=True):
    kernels: list[KernelTotal]
    activities: list[Activity]
    """They are in order, and their times count from the first one's start."""


def make_profile(trace: Sequence[Activity]) -> Profile:
    ordered = sorted(trace, key=lambda activity: activity.start_ns)
    origin_ns = ordered[0].start_ns
    activities = [replace(a, start_ns=a.start_ns - origin_ns, end_ns=a.end_ns - origin_ns) for a in ordered]
    kernels: dict[str, KernelTotal] = {}
    busy_until_ns = 0
    for activity in activities:
        launch = asdict(activity.launch) if activity.launch else {}
        kernel = kernels.setdefault(activity.name, KernelTotal(activity.name, **launch))
        kernel.count += 1
        kernel.time_us += (activity.end_ns - activity.start_ns) / 1000
        kernel.gap_us += max(0, activity.start_ns - busy_until_ns) / 1000
        busy_until_ns = max(busy_until_ns, activity.end_ns)
    return Profile(list(kernels.values()), activities)
