"""Gives a tape its memory at the very addresses that the worker had, so that every pointer stays right.

Both processes are forks of one, and their drivers would choose the same addresses, from the highest that are
free and from the lowest. So the replayer holds the high range while its own driver starts, and then has the
driver reserve both. It cannot reserve a tape's allocations one by one, because the driver ignores the
address that is asked for a small range.
"""

import mmap
from collections.abc import Callable
from typing import Any

import numpy

from kernelcup.cuda.driver import DriverError, call, cuda
from kernelcup.cuda.pages import PAGE_BYTES, allocate_pages, import_pages, map_pages
from kernelcup.cuda.tape import SKIPPED_ADDRESS_BYTES, BadTape, Span, merged

HIGH_RANGE_BYTES = 4 << 40
LOW_RANGE_BYTES = 900 << 30
# A driver with few addresses, as under WSL2, is asked for half as many each time, down to this.
LEAST_RANGE_BYTES = 16 << 30
# The driver reserves in these units.
RESERVATION_BYTES = 32 << 20
# This much is left free at each end, for what the driver maps while it reserves.
MARGIN_BYTES = SKIPPED_ADDRESS_BYTES // 2


class HeldRange:
    def __init__(self) -> None:
        try:
            self._mapping = mmap.mmap(-1, HIGH_RANGE_BYTES, flags=mmap.MAP_PRIVATE, prot=0)
        except OSError as error:
            raise OSError("the replayer cannot hold the worker's addresses (see ulimit -v)") from error

    def hand_to_driver(self) -> Span:
        address = numpy.frombuffer(self._mapping, numpy.uint8).ctypes.data
        self._mapping.close()
        end = address - address % RESERVATION_BYTES + HIGH_RANGE_BYTES - MARGIN_BYTES
        return _reserve(HIGH_RANGE_BYTES - 2 * MARGIN_BYTES, end)


def reserve_low_range() -> Span:
    return _reserve(LOW_RANGE_BYTES)


def _reserve(nbytes: int, end: int | None = None) -> Span:
    """Without an `end`, the driver chooses the place."""
    while nbytes >= LEAST_RANGE_BYTES:
        status, address = cuda.cuMemAddressReserve(nbytes, PAGE_BYTES, end - nbytes if end else 0, 0)
        if status == cuda.CUresult.CUDA_SUCCESS:
            return Span(int(address), nbytes)
        nbytes = nbytes // 2 // RESERVATION_BYTES * RESERVATION_BYTES
    raise DriverError(
        f"a driver that cannot reserve {LEAST_RANGE_BYTES >> 30} GiB of addresses ({status.name})"
    )


class TapeMemory:
    """A tape's memory and the judge's box, which lies deep in the high range, beyond any worker's memory."""

    def __init__(
        self, allocations: list[Span], ranges: list[Span], box_descriptor: int, box_bytes: int
    ) -> None:
        self.spans, self.box = merged(allocations, PAGE_BYTES), Span(ranges[-1].address, box_bytes)
        self.nbytes = sum(span.nbytes for span in self.spans)
        for span in self.spans:
            if not any(reserved.address <= span.address and span.end <= reserved.end for reserved in ranges):
                raise BadTape(f"its memory at {span.address:#x} cannot have the same address in the replayer")
        self._moves: list[tuple[Span, int, Any]] = []
        self._handles = [import_pages(box_descriptor)]
        map_pages(self._handles[0], self.box.address, box_bytes)
        for span in self.spans:
            map_pages(self._new_pages(span), span.address, span.nbytes)

    def find_next_place(self) -> None:
        """Maps other physical pages behind the box. The old ones are kept, or they would be reused."""
        address = self.box.end
        for span in self.spans:
            map_pages(handle := self._new_pages(span), address, span.nbytes)
            self._moves.append((span, address, handle))
            address += span.nbytes

    def copy_to_next_place(self, copy: Callable[[int, int, int], None]) -> None:
        for span, address, _ in self._moves:
            copy(address, span.address, span.nbytes)

    def move(self) -> None:
        """Puts the pages of the next place, if one was found, at the tape's addresses."""
        while self._moves:
            span, address, handle = self._moves.pop()
            call(cuda.cuMemUnmap, address, span.nbytes)
            call(cuda.cuMemUnmap, span.address, span.nbytes)
            map_pages(handle, span.address, span.nbytes)

    def release(self) -> None:
        self.move()
        for span in [*self.spans, self.box]:
            call(cuda.cuMemUnmap, span.address, span.nbytes)
        for handle in self._handles:
            call(cuda.cuMemRelease, handle)

    def _new_pages(self, span: Span) -> Any:
        self._handles.append(allocate_pages(span.nbytes))
        return self._handles[-1]
