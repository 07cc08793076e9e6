"""The driver's many kinds of copy, as a tape's three."""

import ctypes
from typing import Any

from kernelcup.cuda.driver import attempt, cuda
from kernelcup.cuda.record.kernels import LeftOut
from kernelcup.cuda.tape import Copy, Download, Operation, Rows, Upload

HOST_MEMORY, DEVICE_MEMORY, ARRAY_MEMORY = 1, 2, 3


def copy_between(destination: Rows, source: Rows) -> Operation | None:
    if is_on_gpu(source.address):
        return Copy(destination, source) if is_on_gpu(destination.address) else Download(source)
    if not is_on_gpu(destination.address):
        return None
    starts = (source.address + row * source.pitch_bytes for row in range(source.count))
    return Upload(destination, b"".join(ctypes.string_at(start, source.width_bytes) for start in starts))


def described_copy(copy: Any) -> Operation | None:
    """From a `Copy2D` or a `Copy3D`."""

    def rows(side: Any) -> Rows:
        if side.memory_type == ARRAY_MEMORY or getattr(side, "z", 0) or getattr(copy, "depth", 1) > 1:
            raise LeftOut("a copy of a CUDA array, or in three dimensions")
        start = side.host if side.memory_type == HOST_MEMORY else side.device
        return Rows(
            start + side.y * side.pitch_bytes + side.x_bytes, copy.width_bytes, copy.rows, side.pitch_bytes
        )

    return copy_between(rows(copy.destination), rows(copy.source)) if copy.width_bytes and copy.rows else None


def is_on_gpu(address: int) -> bool:
    memory_type = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return bool(attempt(cuda.cuPointerGetAttribute, memory_type, address) == DEVICE_MEMORY)
