"""Guard zones around a test's inputs. The judge fills them and reads them, in memory that it maps itself."""

from collections.abc import Iterator

import torch
from msgspec.structs import replace

from kernelcup.model.failure import Cause, Rejection
from kernelcup.protocol.layout import Layout
from kernelcup.tensors.packing import ALIGNMENT_BYTES, Packing, starts
from kernelcup.tensors.poison import POISON_BYTE, ZONE_BYTES, describe_overrun

# Poison is huge, and spoils a sum or a maximum. This is NaN in every float, and spoils a product with zero.
NAN_BYTE = 0xFF
# Thousands of inputs get narrower zones.
MOST_BYTES_IN_ALL = 64 << 20


def with_zones(inputs: Packing) -> Packing:
    each_bytes = MOST_BYTES_IN_ALL // (2 * len(inputs.layout.blocks) or 1)
    margin_bytes = min(ZONE_BYTES, each_bytes - each_bytes % ALIGNMENT_BYTES)
    return inputs._replace(layout=replace(inputs.layout, margin_bytes=margin_bytes))


def zone_byte(turn: int) -> int:
    """Both kinds spoil the answer of an entry that reads past an input, and they take turns."""
    return POISON_BYTE if turn % 2 else NAN_BYTE


def fill_zones(layout: Layout, buffer: torch.Tensor, filling: int) -> None:
    for before, after in _zones(layout, buffer):
        before.fill_(filling)
        after.fill_(filling)


def check_zones(layout: Layout, buffer: torch.Tensor, filling: int) -> None:
    for block, (before, after) in enumerate(_zones(layout, buffer)):
        if overrun := describe_overrun(before, after, filling):
            number, view = next(pair for pair in enumerate(layout.views, 1) if pair[1].block == block)
            tensor = f"input tensor {number} ({view.dtype} {list(view.shape)})"
            raise Rejection(Cause.OUT_OF_BOUNDS, f"Overrun: the entry {overrun} of {tensor}.")


def _zones(layout: Layout, buffer: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if margin := layout.margin_bytes:
        for block, start in zip(layout.blocks, starts(layout), strict=False):
            yield buffer[start - margin : start], buffer[start + block.nbytes :][:margin]
