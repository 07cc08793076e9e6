"""Takes an answer apart into its tensors, and measures how far two of them lie apart."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

# Outputs reach 8 GB, so they are worked on in pieces of this many elements.
PIECE_ELEMENTS = 1 << 25
SAMPLED_ELEMENTS = 1 << 16
LEAST_QUANTISED_SIZE = 4
WHOLE = "the output"

Parts = dict[str, torch.Tensor]
"""An answer's tensors and numbers, by names such as `the output[1]`."""


class Named(dict[str, Any]):
    """An answer whose keys are whole names of its parts, such as `the gradient of x`."""


class Gap(NamedTuple):
    """Both figures are infinite if either side holds a NaN."""

    rms: float
    worst: float


def part_name(container: object, name: str, key: object) -> str:
    return str(key) if isinstance(container, Named) else f"{name}[{key!r}]"


def parts_of(answer: object, name: str = WHOLE) -> Parts:
    if isinstance(answer, torch.Tensor):
        # Torch can convert packed FP4 to nothing else.
        return {} if answer.dtype == torch.float4_e2m1fn_x2 else {name: answer.detach()}
    if isinstance(answer, int | float):
        return {name: torch.tensor(answer, dtype=torch.float64 if isinstance(answer, float) else None)}
    nested = (parts_of(item, part_name(answer, name, key)) for key, item in _items(answer))
    return {name: part for parts in nested for name, part in parts.items()}


def with_parts(answer: Any, changed: Mapping[str, torch.Tensor], name: str = WHOLE) -> Any:
    if name in changed and not isinstance(answer, Named):
        return changed[name] if isinstance(answer, torch.Tensor) else changed[name].item()
    items = {key: with_parts(item, changed, part_name(answer, name, key)) for key, item in _items(answer)}
    if isinstance(answer, tuple | list):
        return (tuple if isinstance(answer, tuple) else list)(items.values())
    if isinstance(answer, Named):
        return Named(items)
    return items if isinstance(answer, dict) else answer


def paired(got: object, expected: object) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """The parts that both have, in one shape and on one device."""
    got_parts = parts_of(got)
    for name, right in parts_of(expected).items():
        if (part := got_parts.get(name)) is not None and (part.shape, part.device) == (
            right.shape,
            right.device,
        ):
            yield name, part, right


def is_integral(part: torch.Tensor) -> bool:
    return not (part.is_floating_point() or part.is_complex())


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
        if not math.isfinite(largest := _largest(difference)):
            # Equal infinities are no error.
            largest = _largest(difference := difference.masked_fill_(first == second, 0))
        if not math.isfinite(largest):
            return Gap(math.inf, math.inf)
        if largest:
            # Unscaled, the squares of very small or very large errors would leave the range of fp32.
            squares += (largest * torch.linalg.vector_norm(difference.div_(largest)).item()) ** 2
        worst = max(worst, largest)
    return Gap(math.sqrt(squares / max(one.numel(), 1)), worst)


def size_of(part: torch.Tensor) -> float:
    """The RMS of the finite values. Integers have the size 1, to go with their gaps."""
    if is_integral(part):
        return 1.0
    squares = 0.0
    for (piece,) in pieces(part):
        finite = _workable(piece).nan_to_num(0.0, 0.0, 0.0)
        if largest := _largest(finite):
            squares += (largest * torch.linalg.vector_norm(finite.div_(largest)).item()) ** 2
    return math.sqrt(squares / max(part.numel(), 1))


def quantised_size(part: torch.Tensor) -> float:
    """The RMS of int8 values that stand for rounded floats. It is 0 for any other part, such as a mask."""
    size = size_of(sample(part).float()) if part.dtype is torch.int8 else 0.0
    return size if size >= LEAST_QUANTISED_SIZE else 0.0


def is_finite(part: torch.Tensor) -> bool:
    return is_integral(part) or all(math.isfinite(_largest(_workable(piece))) for (piece,) in pieces(part))


def sample(part: torch.Tensor) -> torch.Tensor:
    """The same elements of any tensor of this shape."""
    if part.numel() <= SAMPLED_ELEMENTS:
        return part
    # An odd step visits every column of a width that is a power of two.
    places = torch.arange(0, part.numel(), part.numel() // SAMPLED_ELEMENTS | 1, device=part.device)
    return part.view(torch.uint8).take(places).view(part.dtype) if part.itemsize == 1 else part.take(places)


def _items(answer: object) -> list[tuple[Any, Any]]:
    if isinstance(answer, dict):
        return list(answer.items())
    return list(enumerate(answer)) if isinstance(answer, tuple | list) else []


def _workable(piece: torch.Tensor) -> torch.Tensor:
    return piece if piece.dtype is torch.float64 or piece.is_complex() else piece.float()


def _largest(piece: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(piece, math.inf))
