"""Takes an answer apart into its tensors, and measures how far two of them lie apart."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

# Outputs reach 8 GB, so they are worked on in pieces of this many elements.
PIECE_ELEMENTS = 1 << 25
SAMPLED_ELEMENTS = 1 << 16
LEAST_QUANTISED_SIZE = 4
# A part with fewer elements may be near zero, or near another answer, by chance. So several are drawn.
FEW_ELEMENTS = 64
WHOLE = "the output"
# Torch cannot `take` from these, nor from most dtypes of one byte.
TAKEN_AS = {
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
    torch.complex32: torch.int32,
}

Parts = dict[str, torch.Tensor]
"""An answer's tensors and numbers, by names such as `the output[1]`."""


class Named(dict[str, Any]):
    """An answer whose keys are whole names of its parts, such as `the gradient of x`."""


class Gap(NamedTuple):
    """Both figures are infinite if either side holds a NaN."""

    rms: float
    worst: float


def items_of(answer: object) -> dict[Any, Any] | None:
    """It is None for anything but a tuple, a list or a dict."""
    if isinstance(answer, tuple | list):
        return dict(enumerate(answer))
    return answer if isinstance(answer, dict) else None


def part_name(container: object, name: str, key: object) -> str:
    return str(key) if isinstance(container, Named) else f"{name}[{key!r}]"


def leaves_of(answer: object, name: str = WHOLE) -> Iterator[tuple[str, Any]]:
    if (items := items_of(answer)) is None:
        yield name, answer
    for key, item in (items or {}).items():
        yield from leaves_of(item, part_name(answer, name, key))


def parts_of(answer: object) -> Parts:
    parts = {}
    for name, leaf in leaves_of(answer):
        if isinstance(leaf, int | float):
            parts[name] = torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
        # Torch can convert packed FP4 to nothing else.
        elif isinstance(leaf, torch.Tensor) and leaf.dtype != torch.float4_e2m1fn_x2:
            parts[name] = leaf.detach()
    return parts


def with_parts(answer: Any, changed: Mapping[str, torch.Tensor], name: str = WHOLE) -> Any:
    if (items := items_of(answer)) is None:
        if name not in changed:
            return answer
        return changed[name] if isinstance(answer, torch.Tensor) else changed[name].item()
    items = {key: with_parts(item, changed, part_name(answer, name, key)) for key, item in items.items()}
    if isinstance(answer, dict):
        return Named(items) if isinstance(answer, Named) else items
    return (tuple if isinstance(answer, tuple) else list)(items.values())


def copied(answer: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, answer)


def paired(got: object, expected: object) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """The parts that both have, in one shape and on one device."""
    got_parts = parts_of(got)
    for name, right in parts_of(expected).items():
        part = got_parts.get(name)
        if part is not None and part.shape == right.shape and part.device == right.device:
            yield name, part, right


def unequal_integers(got: object, expected: object) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    for name, part, right in paired(got, expected):
        if is_integral(right) and is_integral(part) and not torch.equal(part.to(right), right):
            yield name, part, right


def is_integral(part: torch.Tensor) -> bool:
    return not (part.is_floating_point() or part.is_complex())


def is_wide_float(dtype: object) -> bool:
    """Floats of one byte hold quantised values, which are neither cast, probed nor differentiated."""
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1


def pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Views of tensors of one shape, in index order. Flattening instead would copy a strided one whole."""
    if tensors[0].numel() <= PIECE_ELEMENTS:
        if tensors[0].numel():
            yield tensors
    elif rows := PIECE_ELEMENTS // tensors[0][0].numel():
        yield from zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    else:
        for row in zip(*tensors, strict=True):
            yield from pieces(*row)


def gap(one: torch.Tensor, other: torch.Tensor) -> Gap:
    """Two integers are 1 apart if they differ at all, since one index is no nearer to another."""
    squares, worst = 0.0, 0.0
    for first, second in pieces(one, other):
        if is_integral(first) and is_integral(second):
            difference = (first != second).float()
        else:
            first, second = _workable(first), _workable(second)
            difference = first - second
        if not math.isfinite(largest := peak_of(difference)):
            # Equal infinities are no error.
            largest = peak_of(difference := difference.masked_fill_(first == second, 0))
        if not math.isfinite(largest):
            return Gap(math.inf, math.inf)
        squares += _sum_of_squares(difference, largest)
        worst = max(worst, largest)
    return Gap(math.sqrt(squares / max(one.numel(), 1)), worst)


def size_of(part: torch.Tensor) -> float:
    """The RMS of the finite values. Integers have the size 1, to go with their gaps."""
    if is_integral(part):
        return 1.0
    finite = (_workable(piece).nan_to_num(0.0, 0.0, 0.0) for (piece,) in pieces(part))
    squares = sum(_sum_of_squares(piece, peak_of(piece)) for piece in finite)
    return math.sqrt(squares / max(part.numel(), 1))


def peak_of(part: torch.Tensor) -> float:
    """The largest magnitude among floats. Torch cannot reduce those of one byte as they are."""
    return float(torch.linalg.vector_norm(part.float() if part.itemsize == 1 else part, math.inf))


def quantised_size(part: torch.Tensor) -> float:
    """The RMS of int8 values that stand for rounded floats. It is 0 for any other part, such as a mask."""
    size = size_of(sample(part).float()) if part.dtype is torch.int8 else 0.0
    return size if size >= LEAST_QUANTISED_SIZE else 0.0


def is_finite(part: torch.Tensor) -> bool:
    return is_integral(part) or all(math.isfinite(peak_of(_workable(piece))) for (piece,) in pieces(part))


def sample(part: torch.Tensor) -> torch.Tensor:
    """The same elements of any tensor of this shape."""
    if part.numel() <= SAMPLED_ELEMENTS:
        return part
    # An odd step visits every column of a width that is a power of two.
    places = torch.arange(0, part.numel(), part.numel() // SAMPLED_ELEMENTS | 1, device=part.device)
    bits = torch.uint8 if part.itemsize == 1 else TAKEN_AS.get(part.dtype)
    return part.view(bits).take(places).view(part.dtype) if bits else part.take(places)


def sampled(values: Any) -> Any:
    """A small copy, which keeps none of the tensors' memory alive."""
    return tree_map_only(torch.Tensor, lambda tensor: sample(tensor.detach()).clone(), values)


def _sum_of_squares(scratch: torch.Tensor, largest: float) -> float:
    """Unscaled, the squares of very small or very large values would leave the range of fp32."""
    return (largest * float(torch.linalg.vector_norm(scratch.div_(largest)))) ** 2 if largest else 0.0


def _workable(piece: torch.Tensor) -> torch.Tensor:
    return piece if piece.dtype is torch.float64 or piece.is_complex() else piece.float()
