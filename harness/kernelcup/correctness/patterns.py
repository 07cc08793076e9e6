"""Finds where in a tensor the wrong elements lie: the last rows, the edge of each tile, one batch."""

import math
from collections.abc import Sequence

import torch

from kernelcup.model.run import IndexRange, Pattern

TILE_SIZES = tuple(2**power for power in range(1, 13))
# Errors that fall at random must show a pattern less often than this.
CHANCE = 1e-5
# A longer axis is not looked at: the map of it would rival the tensor.
MAX_AXIS_LENGTH = 1 << 26


class ErrorMap:
    """For each axis, the indices at which some element is wrong."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._shape = shape
        self._hit: dict[int, torch.Tensor] = {}

    def add(self, wrong: torch.Tensor, position: int) -> None:
        """`wrong` marks a box of the tensor, whose first element has this place in index order."""
        box = wrong.reshape([1] * (len(self._shape) - wrong.dim()) + list(wrong.shape))
        for axis, (size, start) in enumerate(zip(self._shape, unravel(position, self._shape), strict=True)):
            if 1 < size <= MAX_AXIS_LENGTH:
                if axis not in self._hit:
                    self._hit[axis] = wrong.new_zeros(size)
                others = [other for other in range(box.dim()) if other != axis]
                self._hit[axis][start : start + box.shape[axis]] |= box.any(dim=others)

    def pattern(self, mismatched: int) -> Pattern | None:
        spans = tuple(span for axis, hit in self._hit.items() if (span := _span(axis, hit, mismatched)))
        return Pattern(", and ".join(map(self._describe, spans)), spans) if spans else None

    def _describe(self, span: IndexRange) -> str:
        rank, size, count = len(self._shape), self._shape[span.axis], span.last - span.first + 1
        one, many = _axis_name(span.axis, rank)
        axis = f" of axis {span.axis}" if one == "position" and rank > 1 else ""
        indices = str(span.first) if count == 1 else f"{span.first} to {span.last}"
        if span.first == 0 or span.last == (span.period or size) - 1:
            end = "first" if span.first == 0 else "last"
            place = f"the {end} {one}" if count == 1 else f"the {end} {count} {many}"
            place += "" if span.period else f" ({indices})"
        else:
            place = f"{one if count == 1 else many} {indices}"
        return f"in {place} of a tile of {span.period}{axis}" if span.period else f"in {place}{axis}"


def unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def _span(axis: int, hit: torch.Tensor, mismatched: int) -> IndexRange | None:
    """The span that covers least of the axis. It is a plain one, unless tiles explain much more."""
    indices, size = hit.nonzero().flatten(), len(hit)
    best = IndexRange(axis, int(indices[0]), int(indices[-1]))
    for period in (period for period in TILE_SIZES if period < size):
        first, last = map(int, (indices % period).aminmax())
        if _share(tiled := IndexRange(axis, first, last, period), size) <= _share(best, size) / 2:
            best = tiled
    # The chance that so many random places lie within a span of this width, wherever it begins.
    is_chance = mismatched * _share(best, size) ** (mismatched - 1) > CHANCE
    # Few rows escape dense errors by luck, so a wide span counts only if nothing within it is spared.
    is_vague = _share(best, size) > 1 / 2 and len(indices) < _share(best, size) * size
    return None if is_chance or is_vague else best


def _share(span: IndexRange, size: int) -> float:
    width, period = span.last - span.first + 1, span.period or size
    return (size // period * width + min(max(size % period - span.first, 0), width)) / size


def _axis_name(axis: int, rank: int) -> tuple[str, str]:
    if rank > 1 and axis >= rank - 2:
        return ("row", "rows") if axis == rank - 2 else ("column", "columns")
    return ("batch", "batches") if rank > 2 and axis == 0 else ("position", "positions")
