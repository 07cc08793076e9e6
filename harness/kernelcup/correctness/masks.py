"""A finite mask value, such as -1e9, would make an answer so large that no other element of it counts."""

import math

import torch

from kernelcup.correctness.answers import gap, is_wide_float, peak_of, pieces

# Beside lesser values the small ones may be left by cancellation, and so rightly err by a share of the large.
# Such values are mostly positive, like an identity's ones or the first term of a Fourier transform.
LEAST_NEGATIVE, LEAST_POSITIVE = 900, 30_000
# Masks that are added up lie within the first factor of each other, and the rest lie beyond the second.
SPREAD, DISTANCE = 4, 32
# Fewer elements may all be small by chance, or all be huge, as quotients are.
LEAST_ON_EACH_SIDE = 8


def mask_threshold(part: torch.Tensor) -> float:
    """The magnitude from which the part's values are those of a mask. It is infinite if there are none."""
    threshold = math.inf
    if not (is_wide_float(part.dtype) and part.numel()):
        return threshold
    peak = peak_of(part)
    peak = peak if math.isfinite(peak) else _peak_below(part, math.inf)
    while peak >= LEAST_NEGATIVE and (rest := _peak_below(part, peak / SPREAD)) <= peak / DISTANCE:
        unmasked_count = sum(int((piece.abs() < peak / SPREAD).sum()) for (piece,) in pieces(part))
        is_negative = any((piece == -peak).any() for (piece,) in pieces(part))
        if unmasked_count < LEAST_ON_EACH_SIDE or not (is_negative or peak >= LEAST_POSITIVE):
            break
        if part.numel() - unmasked_count >= LEAST_ON_EACH_SIDE:
            # It lies well inside the gap, so that the same elements reach it at any precision.
            threshold = peak / math.sqrt(SPREAD * DISTANCE)
        peak = rest
    return threshold


def unmasked(part: torch.Tensor, right: torch.Tensor, threshold: float) -> torch.Tensor:
    """The part, with zeros where the right answer holds the values of its mask."""
    return part if threshold == math.inf else torch.where(right.abs() >= threshold, part.new_zeros(()), part)


def error_below(threshold: float, part: torch.Tensor, right: torch.Tensor) -> float:
    return gap(unmasked(part, right, threshold), unmasked(right, right, threshold)).rms


def _peak_below(part: torch.Tensor, limit: float) -> float:
    sizes = (piece.abs() for (piece,) in pieces(part))
    return max(float(size.where(size < limit, 0).max()) for size in sizes)
