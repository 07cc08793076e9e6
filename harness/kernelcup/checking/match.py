"""Compares an output with the expected one, a piece at a time, so that a large one needs little memory."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch

from kernelcup.model.run import Accuracy

PIECE_ELEMENTS = 1 << 25


class BrokenReference(Exception):
    """The expected output is unusable, which is the task's fault."""


class Match(tuple[bool, str]):
    """The `(passed, message)` pair that a checker returns, with what was measured on the way."""

    accuracy: Accuracy

    def __new__(cls, passed: bool, message: str = "", accuracy: Accuracy | None = None) -> Self:
        match = super().__new__(cls, (passed, message))
        match.accuracy = accuracy or Accuracy()
        return match


class Tolerance(NamedTuple):
    rtol: float
    atol: float
    same_dtype: bool = False
    either: bool = False
    """FlashInfer's rule: an element is within one bound or the other, rather than within their sum."""
    share_required: float = 1.0

    def allowed(self, expected: torch.Tensor) -> torch.Tensor:
        relative = expected.abs().mul_(self.rtol)
        return relative.clamp_(min=self.atol) if self.either else relative.add_(self.atol)


class Mismatch(NamedTuple):
    excess: float
    position: int
    got: complex
    expected: complex


@dataclass
class Tally:
    mismatched: int = 0
    not_finite: int = 0
    worst: list[Mismatch] = field(default_factory=list)
    tolerance_used: float = 0.0
    absolute_error: float = 0.0
    relative_error: float = 0.0


def match_outputs(got: object, expected: object, tolerance: Tolerance, listed: int = 5) -> Match:
    """Matches tensors, or containers of them, part by part."""
    return _match(got, expected, tolerance, listed, "the output")


def worst_accuracy(first: Accuracy, second: Accuracy) -> Accuracy:
    def worse(name: str) -> float | None:
        values = getattr(first, name), getattr(second, name)
        return max((value for value in values if value is not None), default=None)

    return Accuracy(**{name: worse(name) for name in Accuracy.__struct_fields__})


def _match(got: object, expected: object, tolerance: Tolerance, listed: int, name: str) -> Match:
    if isinstance(expected, int | float) and isinstance(got, int | float):
        got, expected = (torch.tensor(number, dtype=torch.float64) for number in (got, expected))
    if isinstance(expected, torch.Tensor) and isinstance(got, torch.Tensor):
        return _match_tensors(got, expected, tolerance, listed, name)
    if isinstance(expected, tuple | list) and isinstance(got, tuple | list) and len(got) == len(expected):
        parts = [(index, got[index], part) for index, part in enumerate(expected)]
    elif isinstance(expected, dict) and isinstance(got, dict) and got.keys() == expected.keys():
        parts = [(key, got[key], part) for key, part in expected.items()]
    elif isinstance(expected, str | None) and isinstance(got, str | None) and got == expected:
        parts = []
    else:
        return Match(False, f"{name} is {_kind(got)}, expected {_kind(expected)}")
    accuracy = Accuracy()
    for key, got_part, expected_part in parts:
        match = _match(got_part, expected_part, tolerance, listed, f"{name}[{key!r}]")
        if not match[0]:
            return match
        accuracy = worst_accuracy(accuracy, match.accuracy)
    return Match(True, accuracy=accuracy)


def _kind(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _match_tensors(
    got: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, listed: int, name: str
) -> Match:
    if got.shape != expected.shape:
        return Match(False, f"{name} has shape {list(got.shape)}, expected {list(expected.shape)}")
    if got.device != expected.device:
        return Match(False, f"{name} is on {got.device}, expected {expected.device}")
    same_kind = (got.is_floating_point(), got.is_complex()) == (
        expected.is_floating_point(),
        expected.is_complex(),
    )
    if not same_kind or (tolerance.same_dtype and got.dtype != expected.dtype):
        return Match(False, f"{name} has dtype {got.dtype}, expected {expected.dtype}")

    tally, position = Tally(), 0
    for got_piece, expected_piece in _pieces(got.detach(), expected.detach()):
        _tally_piece(got_piece, expected_piece, tolerance, listed, position, tally)
        position += got_piece.numel()
    accuracy = Accuracy(
        tolerance_used=tally.tolerance_used,
        max_absolute_error=tally.absolute_error if tolerance.either else None,
        max_relative_error=tally.relative_error if tolerance.either else None,
    )
    if not tally.not_finite and position - tally.mismatched >= tolerance.share_required * position:
        return Match(True, accuracy=accuracy)
    return Match(False, _report(tally, got.shape, tolerance, name), accuracy)


def _pieces(got: torch.Tensor, expected: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Views of both, in index order. Flattening instead would copy a strided tensor whole."""
    if got.numel() <= PIECE_ELEMENTS:
        if got.numel():
            yield got, expected
    elif rows := PIECE_ELEMENTS // got[0].numel():
        yield from zip(got.split(rows), expected.split(rows), strict=True)
    else:
        for got_row, expected_row in zip(got, expected, strict=True):
            yield from _pieces(got_row, expected_row)


def _working_dtype(*tensors: torch.Tensor) -> torch.dtype:
    if tensors[0].is_complex():
        return torch.complex128
    is_narrow = all(tensor.is_floating_point() and tensor.itemsize <= 4 for tensor in tensors)
    return torch.float32 if is_narrow else torch.float64


def _tally_piece(
    got: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, listed: int, position: int, tally: Tally
) -> None:
    dtype = _working_dtype(got, expected)
    wide_got, wide_expected = got.to(dtype), expected.to(dtype)
    error, allowed = (wide_got - wide_expected).abs(), tolerance.allowed(wide_expected)
    if tolerance.either:
        finite_error = error.nan_to_num(0.0, 0.0)
        relative_error = (finite_error / (wide_expected.abs() + 1e-8)).nan_to_num(0.0)
        tally.absolute_error = max(tally.absolute_error, finite_error.max().item())
        tally.relative_error = max(tally.relative_error, relative_error.max().item())
    excess = error / allowed
    used = excess.max().item()
    # NaN fails this test too, so anything out of the ordinary gets the closer look below.
    if used < 1:
        tally.tolerance_used = max(tally.tolerance_used, used)
        return

    if wide_expected.isnan().any():
        raise BrokenReference("the reference's output contains NaN")
    # Integers beyond 2**53 can differ and still convert to the same float.
    equal = got == expected if dtype == torch.float64 and got.itemsize == 8 else wide_got == wide_expected
    wrong = ~(equal | (error.isfinite() & (error <= allowed) & (allowed > 0)))
    excess = excess.nan_to_num_(math.inf, math.inf).masked_fill_(equal, 0.0).flatten()
    count = int(wrong.sum())
    tally.mismatched += count
    tally.not_finite += int((wrong & ~wide_got.isfinite()).sum())
    tally.tolerance_used = max(tally.tolerance_used, excess.nan_to_num(posinf=0.0).max().item())
    for index in excess.topk(min(listed, count)).indices.tolist():
        values = wide_got.flatten()[index].item(), wide_expected.flatten()[index].item()
        tally.worst.append(Mismatch(excess[index].item(), position + index, *values))
    tally.worst = heapq.nlargest(listed, tally.worst, key=lambda mismatch: mismatch.excess)


def _report(tally: Tally, shape: torch.Size, tolerance: Tolerance, name: str) -> str:
    total = shape.numel()
    not_finite = f", {tally.not_finite:,} of them NaN or infinite" if tally.not_finite else ""
    lines = [
        f"{tally.mismatched:,} of {total:,} elements of {name} ({100 * tally.mismatched / total:.3g}%) "
        f"are outside rtol={tolerance.rtol:g}, atol={tolerance.atol:g}{not_finite}. The worst:"
    ]
    for excess, position, got, expected in tally.worst:
        index = [position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
        times = f" ({excess:.3g} times the tolerance)" if math.isfinite(excess) else ""
        lines.append(f"  at {index}: got {got:.7g}, expected {expected:.7g}{times}")
    return "\n".join(lines)
