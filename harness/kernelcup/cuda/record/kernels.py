"""Describes a launch, which names its kernel by a handle, in terms that another process can use."""

import ctypes
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelcup.cuda.driver import attempt, call, cuda, parameters_of, read_fields
from kernelcup.cuda.record.callbacks import caller_is_library
from kernelcup.cuda.record.cubins import Cubin
from kernelcup.cuda.tape import FUNCTION_ATTRIBUTES, LAUNCH_ATTRIBUTE_WORDS, OVERLAP, Kernel, Span, Variable


class LeftOut(Exception):
    """Names something that a tape cannot hold."""


class Function(NamedTuple):
    handle: Any
    binary: int
    name: str
    parameters: list[tuple[int, int]]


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
    """Describes the launches of one call only, since a handle may mean another function later."""

    def __init__(self, binaries: Binaries) -> None:
        self._binaries = binaries
        self._functions: dict[int, Function] = {}
        self.modules: dict[int, Any] = {}
        """The loaded module of each binary that the call has used."""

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
        kept = {n: attributes[n][:words] for n, words in LAUNCH_ATTRIBUTE_WORDS.items() if n in attributes}
        overlaps = bool(attributes.get(OVERLAP, [0])[0])
        return Kernel(function.binary, function.name, tuple(dimensions), parameters, settings, kept, overlaps)

    def variables(self) -> Iterator[Variable]:
        for binary, module in self.modules.items():
            for name in self._binaries.cubins[binary].variables:
                if found := attempt(cuda.cuModuleGetGlobal, module, name):
                    yield Variable(binary, name.decode(), Span(*map(int, found)))

    def _look_up(self, handle: int) -> Function:
        # The runtime launches by a kernel's handle, which belongs to no context, instead of a function's.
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
    (nbytes,) = read_fields(options[cuda.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT], "N")
    return ctypes.string_at(options[cuda.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT], nbytes)
