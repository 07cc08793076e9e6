"""Finds the memory that a call's steps can reach, and the part of it that may hold state."""

import bisect
import ctypes
import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy
import torch

from kernelcup.cuda.driver import attempt, call, cuda
from kernelcup.cuda.tape import Kernel, Span, Step, Upload, rows_of

LOWEST_POINTER, POINTER_LIMIT = 1 << 32, 1 << 48
# After this many words that point nowhere, a buffer is taken to hold data rather than pointers.
MOST_MISSES = 200
# Tables of pointers and tensor descriptors are small, so larger buffers are not searched.
MOST_SEARCHED_BYTES = 256 << 10


class Allocation(NamedTuple):
    span: Span
    live: list[Span]
    """The parts that are in use between calls."""


class ReachableMemory:
    """Any aligned word that points into an allocation is taken for a pointer. A false one does no harm."""

    def __init__(self, known: list[list[Allocation]], boxes: list[Span]) -> None:
        """Each list of `known` allocations overrules the later ones, and what torch and the driver say.

        Nothing else in the judge's `boxes` counts, since a box may be replaced before it could be saved.
        """
        self._boxes = boxes
        self._sources = [sorted(some, key=_start) for some in (*known, _torch_segments())]
        self.found: dict[Span, list[Span]] = {}
        """Each allocation that was reached, with the parts of it that are in use."""
        self._unsearched: list[Span] = []
        # The same words come up in the parameters of hundreds of launches.
        self._around = functools.cache(self._look_up)

    def follow(self, steps: list[Step], addresses: list[int]) -> None:
        self._add(addresses)
        for operation in (step.operation for step in steps):
            self._add(edge for rows in rows_of(operation) for edge in (rows.address, rows.span.end - 1))
            if isinstance(operation, Kernel):
                self._search(operation.parameters)
            elif isinstance(operation, Upload):
                self._search(operation.content[:MOST_SEARCHED_BYTES])
        while self._unsearched:
            span = self._unsearched.pop()
            content = ctypes.create_string_buffer(span.nbytes)
            call(cuda.cuMemcpy, ctypes.addressof(content), span.address, span.nbytes)
            self._search(content.raw)

    def _search(self, content: bytes) -> None:
        words = numpy.frombuffer(content, "<u8", len(content) // 8)
        # The highest words come first, because pairs of small numbers look like low addresses.
        self._add(numpy.unique(words[(words >= LOWEST_POINTER) & (words < POINTER_LIMIT)])[::-1].tolist())

    def _add(self, pointers: Iterable[int]) -> None:
        misses = 0
        for allocation in map(self._around, pointers):
            if allocation is None:
                if (misses := misses + 1) == MOST_MISSES:
                    return
            elif allocation.span not in self.found:
                self.found[allocation.span] = allocation.live
                self._unsearched += [span for span in allocation.live if span.nbytes <= MOST_SEARCHED_BYTES]

    def _look_up(self, pointer: int) -> Allocation | None:
        for allocations in self._sources:
            after = bisect.bisect(allocations, pointer, key=_start)
            if after and pointer < allocations[after - 1].span.end:
                return allocations[after - 1]
        is_in_a_box = any(box.address <= pointer < box.end for box in self._boxes)
        span = None if is_in_a_box else allocation_at(pointer)
        return Allocation(span, [span]) if span else None


def _start(allocation: Allocation) -> int:
    return allocation.span.address


def allocation_at(pointer: int) -> Span | None:
    found = attempt(cuda.cuMemGetAddressRange, pointer)
    return Span(*map(int, found)) if found else None


def _torch_segments() -> list[Allocation]:
    segments = []
    for segment in torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else []:
        blocks = [block for block in segment["blocks"] if block["state"] != "inactive"]
        live = [Span(block["address"], block["size"]) for block in blocks]
        segments.append(Allocation(Span(segment["address"], segment["total_size"]), live))
    return segments
