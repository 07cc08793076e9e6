"""Describes a launch, which names its kernel by a handle, in terms that another process can use."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kernelcup.cuda.driver import attempt, call, cuda, function_attribute, parameters_of, read_fields
from kernelcup.cuda.record.callbacks import find_caller
from kernelcup.cuda.record.cubins import Cubin
from kernelcup.cuda.tape import (
    FUTURE_FUNCTION_ATTRIBUTES,
    LAUNCH_ATTRIBUTE_WORDS,
    OVERLAP,
    SETTABLE_FUNCTION_ATTRIBUTES,
    Kernel,
    Span,
    Variable,
)

# A launch with one of these attributes records an event, which becomes part of the order of the steps.
EVENT_ATTRIBUTES = (7, 12)
# No result depends on these attributes: a filler, the L2 window, the host's way of waiting, the memory
# domains, leave to update a node, and NVLink's scheduling.
HINTS = (0, 1, 3, 9, 10, 13, 16)


class LeftOut(Exception):
    """Names something that a tape cannot hold."""


class LaunchedFunction(NamedTuple):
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
            self.cubins.append(Cubin(content, find_caller()))

    def claim_latest(self, module: int) -> None:
        """Ties a module that has just been loaded to its cubin. Many cubins may hold a kernel of one name."""
        self._by_module.pop(module, None)
        if len(self.cubins) > self._claimed:
            self._claimed = len(self.cubins)
            self._by_module[module] = self._claimed - 1

    def claim_library(self, library: int) -> None:
        """The driver would put off loading a library's cubin until some later call, which is not watched."""
        # Vendors' libraries are many and large, and their kernels of one name are the same code.
        if find_caller().is_own and (module := attempt(cuda.cuLibraryGetModule, library)) is not None:
            self.claim_latest(int(module))

    def holding(self, name: bytes, module: int) -> list[int]:
        """The binaries that a kernel may be in, with the likeliest first."""
        if module in self._by_module and self.cubins[self._by_module[module]].has_kernel(name):
            return [self._by_module[module]]
        named = [number for number, cubin in enumerate(self.cubins) if cubin.has_kernel(name)][::-1]
        if not named:
            raise LeftOut("a kernel whose binary was not seen")
        # The runtime loads an extension's cubin at its first launch, so the same file loads and launches it.
        launcher = find_caller()
        return [number for number in named if self.cubins[number].loader == launcher] or named


class Kernels:
    """Describes the launches of one call only, since a handle may mean another function later."""

    def __init__(self, binaries: Binaries, note: Callable[[str], None]) -> None:
        """`note` is told of what a launch is recorded without."""
        self._binaries, self._note = binaries, note
        self._functions: dict[int, LaunchedFunction] = {}
        self.modules: dict[int, Any] = {}
        """The loaded module of each binary that the call has used."""

    def describe(
        self, handle: int, dimensions: Any, arguments: int, extra: int, attributes: dict[int, list[int]]
    ) -> Kernel:
        if handle not in self._functions:
            self._functions[handle] = self._look_up(handle)
        function = self._functions[handle]
        numbers = [*SETTABLE_FUNCTION_ATTRIBUTES, *FUTURE_FUNCTION_ATTRIBUTES]
        settings = {
            n: value for n in numbers if (value := function_attribute(function.handle, n)) is not None
        }
        unknown = sorted(attributes.keys() - {*LAUNCH_ATTRIBUTE_WORDS, OVERLAP, *EVENT_ATTRIBUTES, *HINTS})
        for number in unknown:
            self._note(f"the launch attribute {number}, which this release does not know")
        parameters = _packed(function, arguments) if arguments else _given_packed(extra)
        kept = {n: attributes[n][:words] for n, words in LAUNCH_ATTRIBUTE_WORDS.items() if n in attributes}
        overlaps = bool(attributes.get(OVERLAP, [0])[0])
        return Kernel(
            function.binary, function.name, tuple(dimensions), parameters, settings, kept, overlaps, unknown
        )

    def variables(self) -> Iterator[Variable]:
        for binary, module in self.modules.items():
            for name in self._binaries.cubins[binary].variables:
                if found := attempt(cuda.cuModuleGetGlobal, module, name):
                    yield Variable(binary, name.decode(), Span(*map(int, found)))

    def _look_up(self, handle: int) -> LaunchedFunction:
        # The runtime launches by a kernel's handle, which belongs to no context, instead of a function's.
        function = attempt(cuda.cuKernelGetFunction, handle) or cuda.CUfunction(handle)
        name, module = call(cuda.cuFuncGetName, function), call(cuda.cuFuncGetModule, function)
        binary, *others = self._binaries.holding(name, int(module))
        cubins = [self._binaries.cubins[number] for number in (binary, *others)]
        if len({cubin.content for cubin in cubins if cubin.loader.is_own}) > 1:
            self._note(f"two kernels that are both named {name.decode()}")
        self.modules[binary] = module
        return LaunchedFunction(function, binary, name.decode(), parameters_of(function))


def _packed(function: LaunchedFunction, arguments: int) -> bytes:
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
