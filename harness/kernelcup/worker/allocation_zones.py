"""During test calls, poisons what an entry allocates through torch, and puts guard zones around it."""

import contextlib
import ctypes
import functools
import inspect
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from kernelcup.cuda.launch_errors import LaunchErrors
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.run import Location
from kernelcup.tensors.memory import Memory
from kernelcup.tensors.poison import ZONE_BYTES, describe_overrun, poison, watching_allocations

# This is tiny in every float, so adding to a zone shows. It differs from the zones around the inputs, so
# copying from one of those shows too.
ZONE_BYTE = 0x05
# A tensor must be held until its zones are read, and an entry that frees as it goes must still fit.
MOST_HELD_BYTES = 256 << 20
# A call that allocates more often is tuning itself, and should not be timing our work.
MOST_ALLOCATIONS = 512
STORAGE_HEAD_BYTES = 72


class Zones(NamedTuple):
    before: torch.Tensor
    after: torch.Tensor
    tensor: str
    """Its dtype and shape."""
    allocated_at: Location | None


class AllocationZones:
    def __init__(self, memory: Memory, sources: Path, launch_errors: LaunchErrors) -> None:
        self._memory, self._sources, self._launch_errors = memory, sources, launch_errors
        # They are kept by storage, so a workspace that the entry keeps is checked after every call.
        self._zones = WeakIdKeyDictionary()
        self._held: list[torch.UntypedStorage] = []
        self._held_bytes = self._allocations = 0
        self._overrun: Rejection | None = None

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        self._allocations = 0
        with watching_allocations(self._memory.device, self._guard):
            yield
        self._launch_errors.collect()
        self._check()
        if self._overrun:
            raise self._overrun

    def _guard(self, tensor: torch.Tensor) -> None:
        self._allocations += 1
        if self._allocations > MOST_ALLOCATIONS:
            return
        # Our own launches would raise an error that the entry left behind in torch's runtime. Looking for
        # the other runtimes would take longer than all the rest.
        self._launch_errors.collect(str(torch.version.cuda).split(".")[:1])
        if self._held_bytes > MOST_HELD_BYTES:
            self._check()
        outer = tensor.untyped_storage()
        end = ZONE_BYTES + outer.nbytes()
        outer.resize_(0).resize_(end + ZONE_BYTES)
        inner = _made_resizable(outer[ZONE_BYTES:end])
        poison(tensor.set_(inner, 0, tensor.shape, tensor.stride()))
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(outer)
        before, after = whole[:ZONE_BYTES].fill_(ZONE_BYTE), whole[end:].fill_(ZONE_BYTE)
        self._zones[inner] = Zones(before, after, f"{tensor.dtype} {list(tensor.shape)}", self._caller())
        self._held.append(inner)
        self._held_bytes += outer.nbytes()
        if tensor.is_cuda:
            # The entry may go on to use it on a stream that does not wait for this one.
            torch.cuda.current_stream().synchronize()

    def _check(self) -> None:
        self._memory.synchronize()
        for zones in list(self._zones.values()):
            if not self._overrun and (overrun := describe_overrun(zones.before, zones.after, ZONE_BYTE)):
                self._overrun = _rejection(overrun, zones)
        self._held, self._held_bytes = [], 0

    def _caller(self) -> Location | None:
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code.co_filename.startswith(f"{self._sources}/"):
                return Location(frame.f_code.co_filename.removeprefix(f"{self._sources}/"), line)
        return None


def _rejection(overrun: str, zones: Zones) -> Rejection:
    origin = f" at {place.file}:{place.line}" if (place := zones.allocated_at) else ""
    message = f"Overrun: the entry {overrun} of a tensor that it allocated{origin} ({zones.tensor})."
    return Rejection(Cause.OUT_OF_BOUNDS, message, location=place)


def _made_resizable(part: torch.UntypedStorage) -> torch.UntypedStorage:
    """A slice of a storage could grow as any other does, by moving, but torch has no way to allow it."""
    ctypes.c_bool.from_address(part._cdata + _resizable_flag_offset()).value = True
    assert part.resizable()
    return part


@functools.cache
def _resizable_flag_offset() -> int:
    """In `c10::StorageImpl`, it is where a storage first differs from a slice of it after their size."""
    whole = torch.UntypedStorage(nbytes := 12345, device="cpu")
    part = whole[:nbytes]
    one, other = (ctypes.string_at(storage._cdata, STORAGE_HEAD_BYTES) for storage in (whole, part))
    size_at = one.index(nbytes.to_bytes(8, sys.byteorder))
    return next(offset for offset in range(size_at, len(one)) if one[offset] != other[offset])
