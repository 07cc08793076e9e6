"""Loads a tape's binaries, and turns its steps into launches on a stream."""

import bisect
import ctypes
import struct
from functools import partial
from typing import Any

import numpy

from kernelcup.cuda import tape as tapes
from kernelcup.cuda.driver import DriverError, call, cuda, function_attribute, libcuda, parameters_of
from kernelcup.cuda.replay.graph import Launch, Node
from kernelcup.cuda.tape import BadTape, Copy, Download, Fill, Kernel, Rows, Step, Tape, Upload


class LoadedFunction:
    def __init__(self, handle: Any) -> None:
        self.handle, self.parameters = handle, parameters_of(handle)
        self._attributes: dict[int, int] = {}

    def set_attributes(self, attributes: dict[int, int]) -> None:
        if attributes == self._attributes:
            return
        self._attributes = attributes
        for number in tapes.SETTABLE_FUNCTION_ATTRIBUTES:
            if number in attributes and attributes[number] != function_attribute(self.handle, number):
                # Errors are ignored, since the launch itself fails if it needed the attribute.
                libcuda().cuFuncSetAttribute(ctypes.c_void_p(int(self.handle)), number, attributes[number])


class Modules:
    """The binaries, which stay loaded from one tape to the next, and the addresses of their variables."""

    def __init__(self) -> None:
        self.loaded: dict[int, Any] = {}
        self._functions: dict[tuple[int, str], LoadedFunction] = {}
        self._moved: list[tuple[int, int, int]] = []
        """For each variable, in order: its start and its end in the worker, and its start here."""

    def load(self, tape: Tape) -> None:
        for number, binary in tape.binaries.items():
            if number not in self.loaded:
                # The driver would take anything but a cubin for source code, and compile it.
                if not binary.cubin or not binary.cubin.startswith(b"\x7fELF"):
                    raise BadTape("a binary is missing, or is no cubin")
                self.loaded[number] = call(cuda.cuModuleLoadData, binary.cubin)
        self._moved = []
        for variable in tape.variables:
            module = self.loaded[variable.binary]
            address, nbytes = call(cuda.cuModuleGetGlobal, module, variable.name.encode())
            if nbytes != variable.span.nbytes:
                raise BadTape("a variable has another size than its binary says")
            self._moved.append((variable.span.address, variable.span.end, int(address)))
        self._moved.sort()

    def function_of(self, kernel: Kernel) -> LoadedFunction:
        if (key := (kernel.binary, kernel.name)) not in self._functions:
            handle = call(cuda.cuModuleGetFunction, self.loaded[kernel.binary], kernel.name.encode())
            self._functions[key] = LoadedFunction(handle)
        return self._functions[key]

    def address_of(self, recorded: int) -> int:
        if after := bisect.bisect(self._moved, recorded, key=lambda moved: moved[0]):
            start, end, here = self._moved[after - 1]
            if recorded < end:
                return here + recorded - start
        return recorded

    def with_addresses(self, parameters: bytes) -> bytes:
        """Changes every word that pointed into one of the worker's variables to point into ours."""
        if not self._moved:
            return parameters
        changed = bytearray(parameters)
        words = numpy.frombuffer(changed, "<u8", len(changed) // 8)
        for index in numpy.flatnonzero((words >= self._moved[0][0]) & (words < self._moved[-1][1])):
            words[index] = self.address_of(int(words[index]))
        return bytes(changed)


class Launches:
    def __init__(self, steps: list[Step], modules: Modules) -> None:
        self._modules = modules
        operations = [step.operation for step in steps]
        staged = [op.source for op in operations if isinstance(op, Download)]
        staged += [op.destination for op in operations if isinstance(op, Upload)]
        staged_bytes = sum(rows.width_bytes * rows.count for rows in staged)
        # This buffer is the host's side of every upload and download.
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
                parameters = self._modules.with_addresses(kernel.parameters)
                return KernelLaunch(self._modules.function_of(kernel), kernel, parameters, overlaps)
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


class KernelLaunch:
    """A graph is built anew for each replay, so all that can be done once is done here."""

    def __init__(self, function: LoadedFunction, kernel: Kernel, parameters: bytes, overlaps: bool) -> None:
        self._function, self._kernel, self._config = function, kernel, _config(kernel, overlaps)
        # The driver reads as much as the function takes, whatever the tape holds.
        nbytes = max([len(parameters), *map(sum, function.parameters)])
        self._parameters = ctypes.create_string_buffer(parameters, nbytes)
        addresses = [ctypes.addressof(self._parameters) + offset for offset, _ in function.parameters]
        self._arguments = (ctypes.c_uint64 * len(addresses))(*addresses)

    def __call__(self, stream: Any) -> None:
        handle, given = self._function.handle, self._kernel.function_attributes
        self._function.set_attributes(given)
        self._config.hStream = stream
        try:
            call(cuda.cuLaunchKernelEx, self._config, handle, ctypes.addressof(self._arguments), 0)
        except DriverError as error:
            lacking = [f"function attribute {n}" for n in given if given[n] != function_attribute(handle, n)]
            lacking += [f"launch attribute {n}" for n in self._kernel.unknown_attributes]
            raise DriverError(", without ".join([str(error), *lacking])) from None


def _config(kernel: Kernel, overlaps: bool) -> Any:
    config, attributes = cuda.CUlaunchConfig(), []
    config.gridDimX, config.gridDimY, config.gridDimZ = kernel.dimensions[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = kernel.dimensions[3:]
    for number, words in (kernel.launch_attributes | ({tapes.OVERLAP: [1]} if overlaps else {})).items():
        attributes.append(attribute := cuda.CUlaunchAttribute())
        # The ID comes first in the struct. The bindings' own setter would refuse one that is newer than they.
        ctypes.c_int.from_address(attribute.getPtr()).value = number
        ctypes.memmove(attribute.value.getPtr(), value := struct.pack(f"{len(words)}i", *words), len(value))
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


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
    copy = cuda.CUDA_MEMCPY2D()
    copy.srcMemoryType = copy.dstMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_UNIFIED
    copy.srcDevice, copy.srcPitch = source.address, source.pitch_bytes
    copy.dstDevice, copy.dstPitch = destination.address, destination.pitch_bytes
    copy.WidthInBytes, copy.Height = source.width_bytes, source.count
    call(cuda.cuMemcpy2DAsync, copy, stream)
