"""From a function's handle and a launch's arguments to a kernel that another process can load."""

import ctypes
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelcup.cuda.driver import attempt, call, cuda
from kernelcup.cuda.programs import parameters_of
from kernelcup.cuda.record.cubins import Cubin
from kernelcup.cuda.record.origin import caller_is_library
from kernelcup.cuda.structures import read_fields
from kernelcup.cuda.tape import FUNCTION_ATTRIBUTES, Kernel, Span, Variable

LAUNCH_PARAMETER_BUFFER, LAUNCH_PARAMETER_SIZE = 1, 2


class LeftOut(Exception):
    """Names something that a tape cannot hold."""


class Function(NamedTuple):
    handle: Any
    binary: int
    name: str
    parameters: list[tuple[int, int]]
    """The offset and the size of each."""


class Binaries:
    """Every cubin that this process has loaded. A binary's number is its place among them."""

    def __init__(self) -> None:
        self.cubins: list[Cubin] = []
        self._by_module: dict[int, int] = {}
        self._claimed = 0

    def add(self, content: bytes) -> None:
        if content.startswith(b"\x7fELF"):
            self.cubins.append(Cubin(content, is_own=not caller_is_library()))

    def claim_latest(self, module: int) -> None:
        """Triton gives many cubins one kernel's name, so a module that was loaded directly is remembered."""
        self._by_module.pop(module, None)
        if len(self.cubins) > self._claimed:
            self._claimed = len(self.cubins)
            self._by_module[module] = self._claimed - 1

    def holding(self, name: bytes, module: int) -> int:
        claimed = [self._by_module[module]] if module in self._by_module else []
        for number in itertools.chain(claimed, reversed(range(len(self.cubins)))):
            if self.cubins[number].has_kernel(name):
                return number
        raise LeftOut("a kernel whose binary was not seen")


class Kernels:
    """For one call: a handle may mean another function later."""

    def __init__(self, binaries: Binaries) -> None:
        self._binaries = binaries
        self._functions: dict[int, Function] = {}
        self.modules: dict[int, Any] = {}
        """By binary."""

    def describe(
        self, handle: int, dimensions: Any, arguments: int, extra: int, attributes: dict[int, list[int]]
    ) -> Kernel:
        if handle not in self._functions:
            self._functions[handle] = self._look_up(handle)
        function = self._functions[handle]
        settings: Any = tuple(
            call(cuda.cuFuncGetAttribute, cuda.CUfunction_attribute(number), function.handle)
            for number in FUNCTION_ATTRIBUTES
        )
        parameters = _packed(function, arguments) if arguments else _given_packed(extra)
        return Kernel(function.binary, function.name, tuple(dimensions), parameters, settings, attributes)

    def variables(self) -> Iterator[Variable]:
        for binary, module in self.modules.items():
            for name in self._binaries.cubins[binary].variables:
                if found := attempt(cuda.cuModuleGetGlobal, module, name):
                    yield Variable(binary, name.decode(), Span(*map(int, found)))

    def _look_up(self, handle: int) -> Function:
        # The runtime launches kernels that belong to no context yet.
        function = attempt(cuda.cuKernelGetFunction, handle) or cuda.CUfunction(handle)
        name, module = call(cuda.cuFuncGetName, function), call(cuda.cuFuncGetModule, function)
        binary = self._binaries.holding(name, int(module))
        self.modules[binary] = module
        return Function(function, binary, name.decode(), parameters_of(function))


def _packed(function: Function, arguments: int) -> bytes:
    packed = bytearray()
    addresses = read_fields(arguments, f"{len(function.parameters)}P")
    for (offset, nbytes), address in zip(function.parameters, addresses, strict=True):
        packed += bytes(offset - len(packed)) + ctypes.string_at(address, nbytes)
    return bytes(packed)


def _given_packed(extra: int) -> bytes:
    """`extra` lists keys and values, up to a key of zero."""
    options = {}
    while extra and read_fields(extra, "P")[0]:
        key, value = read_fields(extra, "PP")
        options[key], extra = value, extra + 16
    if not options:
        return b""
    return ctypes.string_at(
        options[LAUNCH_PARAMETER_BUFFER], read_fields(options[LAUNCH_PARAMETER_SIZE], "N")[0]
    )
