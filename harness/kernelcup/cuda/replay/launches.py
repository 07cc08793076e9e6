"""A tape's steps as launches on a stream."""

import ctypes
from functools import partial
from typing import Any

from kernelcup.cuda import structures
from kernelcup.cuda.driver import call, cuda
from kernelcup.cuda.programs import parameters_of
from kernelcup.cuda.replay.graph import Launch, Node
from kernelcup.cuda.replay.modules import Modules
from kernelcup.cuda.tape import (
    FUNCTION_ATTRIBUTES,
    MAX_PARAMETER_BYTES,
    Copy,
    Download,
    Fill,
    Kernel,
    Rows,
    Step,
    Upload,
)

UNIFIED_MEMORY = 4


class Launches:
    def __init__(self, steps: list[Step], modules: Modules) -> None:
        self._modules = modules
        operations = [step.operation for step in steps]
        staged = [op.source for op in operations if isinstance(op, Download)]
        staged += [op.destination for op in operations if isinstance(op, Upload)]
        staged_bytes = sum(rows.width_bytes * rows.count for rows in staged)
        # The host's side of every upload and download.
        self._staging = self._unused = int(call(cuda.cuMemAllocHost, staged_bytes)) if staged else 0
        self.nodes = []
        for step in steps:
            # Only one of the tape's own kernels may be overlapped, and never the stamp.
            follows_kernel = len(step.after) == 1 and isinstance(operations[step.after[0]], Kernel)
            overlaps = isinstance(step.operation, Kernel) and step.operation.overlaps and follows_kernel
            self.nodes.append(Node(self._launch_of(step, overlaps), step.after, overlaps))

    def release(self) -> None:
        if self._staging:
            call(cuda.cuMemFreeHost, self._staging)

    def _launch_of(self, step: Step, overlaps: bool) -> Launch:
        match step.operation:
            case Kernel() as kernel:
                function = self._modules.function(kernel.binary, kernel.name)
                offsets = [offset for offset, _ in parameters_of(function)]
                parameters = self._modules.with_addresses(kernel.parameters)
                return partial(_launch, function, kernel, parameters, offsets, overlaps)
            case Fill(destination, value, element_bytes):
                return partial(_fill, self._here(destination), value, element_bytes)
            case Copy(destination, source):
                return partial(_copy, self._here(destination), self._here(source))
            case Upload(destination, content):
                staged = self._stage(destination)
                ctypes.memmove(staged.address, content, len(content))
                return partial(_copy, self._here(destination), staged)
            case Download(source):
                return partial(_copy, self._stage(source), self._here(source))

    def _here(self, rows: Rows) -> Rows:
        return Rows(self._modules.address_of(rows.address), rows.width_bytes, rows.count, rows.pitch_bytes)

    def _stage(self, like: Rows) -> Rows:
        staged = Rows(self._unused, like.width_bytes, like.count, like.width_bytes)
        self._unused = staged.span.end
        return staged


def _launch(
    function: Any, kernel: Kernel, parameters: bytes, offsets: list[int], overlaps: bool, stream: Any
) -> None:
    for number, value in zip(FUNCTION_ATTRIBUTES, kernel.function_attributes, strict=True):
        # Unchecked: an older card lacks some of them, and the launch fails if one was needed.
        cuda.cuFuncSetAttribute(function, cuda.CUfunction_attribute(number), value)
    given = kernel.launch_attributes | ({structures.PROGRAMMATIC_SERIALIZATION: [1]} if overlaps else {})
    listed = [structures.LaunchAttribute(number, words=tuple(words)) for number, words in given.items()]
    attributes = (structures.LaunchAttribute * len(listed))(*listed)
    config = structures.LaunchConfig(kernel.dimensions, int(stream), attributes, len(given))
    buffer = ctypes.create_string_buffer(parameters, MAX_PARAMETER_BYTES)
    arguments = (ctypes.c_uint64 * len(offsets))(*(ctypes.addressof(buffer) + offset for offset in offsets))
    call(
        cuda.cuLaunchKernelEx,
        cuda.CUlaunchConfig(ctypes.addressof(config)),
        function,
        ctypes.addressof(arguments),
        0,
    )


def _fill(rows: Rows, value: int, element_bytes: int, stream: Any) -> None:
    width, bits = rows.width_bytes // element_bytes, 8 * element_bytes
    if rows.count == 1:
        call(getattr(cuda, f"cuMemsetD{bits}Async"), rows.address, value, width, stream)
    else:
        fill = getattr(cuda, f"cuMemsetD2D{bits}Async")
        call(fill, rows.address, rows.pitch_bytes, value, width, rows.count, stream)


def _copy(destination: Rows, source: Rows, stream: Any) -> None:
    if source.count == 1:
        call(cuda.cuMemcpyAsync, destination.address, source.address, source.width_bytes, stream)
        return
    sides = (
        structures.Side2D(memory_type=UNIFIED_MEMORY, device=rows.address, pitch_bytes=rows.pitch_bytes)
        for rows in (source, destination)
    )
    copy = structures.Copy2D(*sides, source.width_bytes, source.count)
    call(cuda.cuMemcpy2DAsync, cuda.CUDA_MEMCPY2D(ctypes.addressof(copy)), stream)
