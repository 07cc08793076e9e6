"""Hardware counters, through CUPTI's range profiler. Most drivers allow them only to administrators."""

import contextlib
import ctypes
import struct
from collections.abc import Callable
from typing import Any

from kernelcup.cuda.driver import call, cuda
from kernelcup.cuda.record.callbacks import Unavailable, load_cupti
from kernelcup.model.profile import Counters

# In the order of the fields of `Counters`. One pass collects them all, so no kernel has to run twice.
METRICS = (
    b"dram__throughput.avg.pct_of_peak_sustained_elapsed",
    b"sm__issue_active.avg.pct_of_peak_sustained_elapsed",
    b"sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    b"sm__warps_active.avg.pct_of_peak_sustained_active",
)
RANGE_PROFILER, AUTO_RANGE, KERNEL_REPLAY = 0, 1, 2
INSUFFICIENT_PRIVILEGES = 35

_NAMES = (ctypes.c_char_p * len(METRICS))(*METRICS)
_METRICS = ctypes.addressof(_NAMES), len(METRICS)

Image = ctypes.Array[ctypes.c_char]


def count(launch: Callable[[], None], kernels: int) -> list[Counters]:
    """Gives the counters of each of the kernels that `launch` starts, in order. Raises `Unavailable`."""
    context = int(call(cuda.cuCtxGetCurrent))
    _cupti("ProfilerInitialize", "")
    with contextlib.ExitStack() as stack:
        host, configuration = _configure(context, stack)
        profiler = _cupti("RangeProfilerEnable", "PP", context, 0)
        stack.callback(_cupti, "RangeProfilerDisable", "P", profiler)
        nbytes = _cupti("RangeProfilerGetCounterDataSize", "PPNNIN", profiler, *_METRICS, kernels, kernels, 0)
        data = ctypes.create_string_buffer(nbytes)
        _cupti("RangeProfilerCounterDataImageInitialize", "PNP", profiler, *_sized(data))
        images, nesting = [*_sized(configuration), *_sized(data)], [1, 1, 0, 1]
        ranges = [AUTO_RANGE, KERNEL_REPLAY, kernels]
        _cupti("RangeProfilerSetConfig", "PNPNPiiNHHNH", profiler, *images, *ranges, *nesting)
        _cupti("RangeProfilerStart", "P", profiler)
        launch()
        call(cuda.cuCtxSynchronize)
        _cupti("RangeProfilerStop", "PNNB", profiler, 0, 0, 0)
        _cupti("RangeProfilerDecodeData", "PN", profiler, 0)
        if _cupti("RangeProfilerGetCounterDataInfo", "PNN", ctypes.addressof(data), nbytes, 0) != kernels:
            raise Unavailable("CUPTI counted other kernels than were launched")
        return [_evaluate(host, data, number) for number in range(kernels)]


def _configure(context: int, stack: contextlib.ExitStack) -> tuple[int, Image]:
    """Gives the object that knows this chip's metrics, and the plan by which ours are collected."""
    chip = _cupti("DeviceGetChipName", "NP", 0, 0)
    available = ctypes.create_string_buffer(
        _cupti("ProfilerGetCounterAvailability", "PNP", context, 0, 0, field=-2)
    )
    _cupti("ProfilerGetCounterAvailability", "PNP", context, *_sized(available))
    host = _cupti("ProfilerHostInitialize", "iPPP", RANGE_PROFILER, chip, ctypes.addressof(available), 0)
    stack.callback(_cupti, "ProfilerHostDeinitialize", "P", host)
    _cupti("ProfilerHostConfigAddMetrics", "PPN", host, *_METRICS)
    configuration = ctypes.create_string_buffer(_cupti("ProfilerHostGetConfigImageSize", "PN", host, 0))
    _cupti("ProfilerHostGetConfigImage", "PNP", host, *_sized(configuration))
    return host, configuration


def _evaluate(host: int, data: Image, number: int) -> Counters:
    percents = (ctypes.c_double * len(METRICS))()
    where = ctypes.addressof(data), len(data), number
    _cupti("ProfilerHostEvaluateToGpuValues", "PPNNPNP", host, *where, *_METRICS, ctypes.addressof(percents))
    # A kernel that ends within one cycle of a unit gives NaN for it, which JSON cannot hold.
    return Counters(*(round(percent / 100, 4) if percent >= 0 else 0.0 for percent in percents))


def _sized(image: Image) -> tuple[int, int]:
    return len(image), ctypes.addressof(image)


def _cupti(name: str, layout: str, *fields: int, field: int = -1) -> Any:
    """Each function takes one struct, which begins with its size and a null pointer, and holds the results.

    `layout` has the other fields, in the letters of `struct`. The one numbered `field` is returned.
    """
    if (function := getattr(load_cupti(), f"cupti{name}", None)) is None:
        raise Unavailable("this CUPTI is older than CUDA 12.6")
    whole = struct.Struct(f"NP{layout}")
    parameters = ctypes.create_string_buffer(whole.pack(whole.size, 0, *fields), 2 * whole.size)
    if (status := function(parameters)) == INSUFFICIENT_PRIVILEGES:
        raise Unavailable("the driver allows them only to administrators, which a confined process is not")
    if status:
        raise Unavailable(f"cupti{name} failed with status {status}")
    return whole.unpack_from(parameters)[field]
