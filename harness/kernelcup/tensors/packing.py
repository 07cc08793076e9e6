"""Lays tensors end to end in a buffer, and finds them there again, with strides and aliasing intact."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kernelcup.protocol.layout import Block, Layout, View
from kernelcup.tensors.memory import Memory

# What torch's CUDA allocator guarantees, and so what kernels rely on.
ALIGNMENT_BYTES = 512

DTYPES = {
    str(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.qint", "torch.quint"))
}


class BadLayout(ValueError):
    pass


class TooLarge(BadLayout):
    """Such an output is no forgery, since a view that repeats one element may have any size."""


class Packing(NamedTuple):
    layout: Layout
    addresses: list[int]
    """Where each block is now."""
    tensors: Sequence[torch.Tensor]
    """Keeps those addresses alive."""

    def copy_into(self, buffer_address: int, memory: Memory) -> None:
        for block, source, start in zip(
            self.layout.blocks, self.addresses, starts(self.layout), strict=False
        ):
            memory.copy(buffer_address + start, source, block.nbytes)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between a tensor's first and its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def starts(layout: Layout) -> list[int]:
    """Where each block begins in the buffer, and last of all where they end."""
    padded = (-(-block.nbytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES for block in layout.blocks)
    *slots, end = itertools.accumulate((nbytes + 2 * layout.margin_bytes for nbytes in padded), initial=0)
    return [*(slot + layout.margin_bytes for slot in slots), end]


def packed_bytes(layout: Layout) -> int:
    return starts(layout)[-1]


def element_bytes(layout: Layout) -> int:
    """The size of the tensors if each were contiguous."""
    return sum(math.prod(view.shape) * DTYPES[view.dtype].itemsize for view in layout.views)


def pack(tensors: Sequence[torch.Tensor], device: torch.device) -> Packing:
    bases = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    used: dict[int, tuple[int, int, bool]] = {}
    for base, tensor in zip(bases, tensors, strict=True):
        first = int(tensor.storage_offset()) * tensor.itemsize
        end = first + extent(tensor.shape, tensor.stride()) * tensor.itemsize
        first, end = (first - first % ALIGNMENT_BYTES, end) if end > first else (0, 0)
        known_first, known_end, _ = used.get(base, (first, end, False))
        used[base] = (min(first, known_first), max(end, known_end), tensor.is_cpu and device.type != "cpu")
    numbers = {base: number for number, base in enumerate(used)}
    views = []
    for base, tensor in zip(bases, tensors, strict=True):
        offset = int(tensor.storage_offset()) - used[base][0] // tensor.itemsize if tensor.numel() else 0
        views.append(View(numbers[base], str(tensor.dtype), tuple(tensor.shape), tensor.stride(), offset))
    blocks = [Block(end - first, on_host) for first, end, on_host in used.values()]
    return Packing(Layout(blocks, views), [base + first for base, (first, _, _) in used.items()], tensors)


def validate(layout: Layout, buffer_bytes: int, max_element_bytes: int) -> None:
    """Raises BadLayout unless every element of every view lies inside the buffer."""
    if packed_bytes(layout) > buffer_bytes:
        raise BadLayout("the blocks do not fit in the buffer")
    for view in layout.views:
        if view.dtype not in DTYPES:
            raise BadLayout(f"unknown dtype {view.dtype!r}")
        if view.block >= len(layout.blocks) or len(view.shape) != len(view.strides):
            raise BadLayout("a view is malformed")
        end = (view.offset + extent(view.shape, view.strides)) * DTYPES[view.dtype].itemsize
        if end > layout.blocks[view.block].nbytes:
            raise BadLayout("a view reaches past its block")
        # An empty tensor has no extent, yet its other sizes can overflow torch's arithmetic.
        if math.prod(max(size, 1) for size in view.shape) > max_element_bytes:
            raise TooLarge(f"the output has shape {list(view.shape)}, which is too large to be right")
    if element_bytes(layout) > max_element_bytes:
        raise TooLarge(f"an output of {element_bytes(layout):,} bytes is too large to be right")


def split(layout: Layout, buffer: torch.Tensor, offset: int = 0) -> list[torch.UntypedStorage]:
    """One storage for each block, so that no tensor can tell that it shares a buffer."""
    whole = buffer.untyped_storage()
    return [
        whole[offset + start : offset + start + block.nbytes]
        for block, start in zip(layout.blocks, starts(layout), strict=False)
    ]


def unpack(layout: Layout, storages: Sequence[torch.UntypedStorage]) -> list[torch.Tensor]:
    tensors = []
    for view in layout.views:
        storage = storages[view.block]
        tensor = torch.empty(0, dtype=DTYPES[view.dtype], device=storage.device)
        tensors.append(tensor.set_(storage, view.offset, view.shape, view.strides))
    return tensors
