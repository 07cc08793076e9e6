"""The CUDA driver, with its status codes turned into exceptions."""

import ctypes
import functools
import struct
from typing import Any

import torch
from cuda.bindings import driver

# Other modules take the bindings from here, under this name.
cuda = driver


class DriverError(RuntimeError):
    pass


def call(function: Any, *arguments: Any) -> Any:
    """Returns the function's one result, or a list of several."""
    status, *results = function(*arguments)
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA out of memory in {function.__name__}")
    if status != cuda.CUresult.CUDA_SUCCESS:
        _, text = cuda.cuGetErrorString(status)
        raise DriverError(f"CUDA error: {(text or b'').decode()} ({status.name} in {function.__name__})")
    return results[0] if len(results) == 1 else results


def attempt(function: Any, *arguments: Any) -> Any:
    """Like `call`, for a question that the driver may decline. It then returns None."""
    try:
        return call(function, *arguments)
    except DriverError:
        return None


@functools.cache
def libcuda() -> ctypes.CDLL:
    """The driver without the bindings, which refuse any attribute that is newer than they are."""
    return ctypes.CDLL("libcuda.so.1")


def function_attribute(function: Any, number: int) -> int | None:
    """Gives None if the driver has no such attribute."""
    value = ctypes.c_int()
    status = libcuda().cuFuncGetAttribute(ctypes.byref(value), number, ctypes.c_void_p(int(function)))
    return None if status else value.value


def parameters_of(function: Any) -> list[tuple[int, int]]:
    """The offset and the size of each of a kernel's parameters."""
    parameters: list[tuple[int, int]] = []
    while found := attempt(cuda.cuFuncGetParamInfo, function, len(parameters)):
        parameters.append(tuple(found))
    return parameters


def read_fields(address: int, layout: str) -> tuple[Any, ...]:
    """Reads the host's memory. `layout` is in the letters of `struct`, which pads as C does."""
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))
