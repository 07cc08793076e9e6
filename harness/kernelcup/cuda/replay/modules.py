"""A tape's binaries, loaded, and where their variables lie here."""

import bisect
from typing import Any

import numpy

from kernelcup.cuda.driver import call, cuda
from kernelcup.cuda.tape import BadTape, Tape


class Modules:
    """They stay loaded from one tape to the next."""

    def __init__(self) -> None:
        self.loaded: dict[int, Any] = {}
        self._moved: list[tuple[int, int, int]] = []
        """For each variable, in order: its start and its end in the worker, and its start here."""

    def load(self, tape: Tape) -> None:
        for number, binary in tape.binaries.items():
            if number not in self.loaded:
                # The driver would compile anything else.
                if not binary.cubin or not binary.cubin.startswith(b"\x7fELF"):
                    raise BadTape("a binary is missing, or is no cubin")
                self.loaded[number] = call(cuda.cuModuleLoadData, binary.cubin)
        self._moved = []
        for variable in tape.variables:
            address, nbytes = call(
                cuda.cuModuleGetGlobal, self.loaded[variable.binary], variable.name.encode()
            )
            if nbytes != variable.span.nbytes:
                raise BadTape("a variable has another size than its binary says")
            self._moved.append((variable.span.address, variable.span.end, int(address)))
        self._moved.sort()

    def function(self, binary: int, name: str) -> Any:
        return call(cuda.cuModuleGetFunction, self.loaded[binary], name.encode())

    def address_of(self, recorded: int) -> int:
        if after := bisect.bisect(self._moved, recorded, key=lambda moved: moved[0]):
            start, end, here = self._moved[after - 1]
            if recorded < end:
                return here + recorded - start
        return recorded

    def with_addresses(self, parameters: bytes) -> bytes:
        """With every word that points to a variable changed."""
        if not self._moved:
            return parameters
        changed = bytearray(parameters)
        words = numpy.frombuffer(changed, "<u8", len(changed) // 8)
        for index in numpy.flatnonzero((words >= self._moved[0][0]) & (words < self._moved[-1][1])):
            words[index] = self.address_of(int(words[index]))
        return bytes(changed)
