"""The memory that a call's steps can reach, and the part of it that may hold state."""

import bisect
import ctypes
from collections.abc import Iterable
from typing import NamedTuple

import numpy
import torch

from kernelcup.cuda.driver import attempt, call, cuda
from kernelcup.cuda.tape import Kernel, Span, Step, Upload, rows_of

LOWEST_POINTER, POINTER_LIMIT = 1 << 32, 1 << 48
# So many words that point nowhere show that it is data which is being searched.
MOST_MISSES = 200
# Tables of pointers and tensor descriptors are small.
MOST_SEARCHED_BYTES = 256 << 10


class Allocation(NamedTuple):
    span: Span
    live: list[Span]
    """The parts that are in use between calls."""


class Reach:
    """Any aligned word that points into an allocation is taken for a pointer. Too many do no harm."""

    def __init__(self, known: Iterable[Allocation], boxes: list[Span]) -> None:
        """`known` come before what torch and the driver say of an address.

        Only they count in the judge's boxes, which may be replaced before their contents could be saved.
        """
        self._known, self._boxes = list(known), boxes
        self._segments = sorted(_torch_segments(), key=lambda segment: segment.span.address)
        self._found: dict[Span, list[Span]] = {}
        self._unsearched: list[Span] = []

    @property
    def allocations(self) -> list[Span]:
        return list(self._found)

    @property
    def live(self) -> list[Span]:
        return [span for live in self._found.values() for span in live]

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
        # The highest first: pairs of small numbers look like low addresses.
        self._add(
            sorted(set(words[(words >= LOWEST_POINTER) & (words < POINTER_LIMIT)].tolist()), reverse=True)
        )

    def _add(self, pointers: Iterable[int]) -> None:
        misses = 0
        for allocation in map(self._around, pointers):
            if allocation is None:
                if (misses := misses + 1) == MOST_MISSES:
                    return
            elif allocation.span not in self._found:
                self._found[allocation.span] = allocation.live
                self._unsearched += [span for span in allocation.live if span.nbytes <= MOST_SEARCHED_BYTES]

    def _around(self, pointer: int) -> Allocation | None:
        after = bisect.bisect(self._segments, pointer, key=lambda segment: segment.span.address)
        for allocation in [*self._known, *self._segments[max(after - 1, 0) : after]]:
            if allocation.span.address <= pointer < allocation.span.end:
                return allocation
        is_in_a_box = any(box.address <= pointer < box.end for box in self._boxes)
        span = None if is_in_a_box else allocation_at(pointer)
        return Allocation(span, [span]) if span else None


def allocation_at(pointer: int) -> Span | None:
    found = attempt(cuda.cuMemGetAddressRange, pointer)
    return Span(*map(int, found)) if found else None


def _torch_segments() -> list[Allocation]:
    if torch.cuda.get_allocator_backend() != "native":
        return []
    return [
        Allocation(
            Span(segment["address"], segment["total_size"]),
            [
                Span(block["address"], block["size"])
                for block in segment["blocks"]
                if block["state"] != "inactive"
            ],
        )
        for segment in torch.cuda.memory_snapshot()
    ]
