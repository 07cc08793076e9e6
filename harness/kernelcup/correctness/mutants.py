"""Answers that a checker must refuse, made from the right one."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

PART = 8
# Fewer elements than this may all be near zero by chance.
LEAST_ZEROED = 16

Answers = Iterator[tuple[str, Any]]
"""Each with a description, and made only when it is wanted: an output may take gigabytes."""
Spoiler = Callable[[torch.Tensor], Iterator[tuple[str, torch.Tensor]]]


def zeros(expected: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.zeros_like, expected)


def constants(expected: Any) -> Answers:
    yield "ones", tree_map_only(torch.Tensor, torch.ones_like, expected)
    yield "the mean", tree_map_only(torch.Tensor, lambda part: torch.full_like(part, _mean(part)), expected)


def echoes(expected: Any, inputs: list[torch.Tensor]) -> Answers:
    shapes = {getattr(leaf, "shape", None) for _, leaf in tree_flatten_with_path(expected)[0]}
    # Packed FP4 cannot be converted to anything.
    for number, given in enumerate(inputs, 1):
        if given.shape in shapes and given.dtype != torch.float4_e2m1fn_x2:
            yield f"input tensor {number}", _echoing(expected, given)


def each_output(expected: Any, spoil: Spoiler) -> Answers:
    """One output at a time is spoilt, and the others are right."""
    leaves, structure = tree_flatten_with_path(expected)
    for number, (path, leaf) in enumerate(leaves):
        if isinstance(leaf, torch.Tensor | int | float) and (right := _as_tensor(leaf)).numel():
            for how, wrong in spoil(right):
                if not torch.equal(wrong, right):
                    parts = [part for _, part in leaves]
                    parts[number] = wrong.view(leaf.dtype) if isinstance(leaf, torch.Tensor) else wrong.item()
                    yield f"the output{keystr(path)} with {how}", structure.unflatten(parts)


def wholly(right: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    if right.numel() >= LEAST_ZEROED:
        yield "zeros throughout", torch.zeros_like(right)
    yield "nonsense throughout", _nonsense(right)


def zeroed_in_part(right: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    if (count := right.numel() // PART) < LEAST_ZEROED:
        return
    for end, part in (("first", slice(count)), ("last", slice(-count, None))):
        wrong = right.clone(memory_format=torch.contiguous_format)
        wrong.view(-1)[part] = 0
        yield f"zeros in its {end} eighth", wrong
    if right.dim() > 1 and (columns := right.shape[-1] // PART):
        wrong = right.clone()
        wrong[..., -columns:] = 0
        yield "zeros in the last eighth of each row", wrong


def wrong_at_an_edge(right: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Where a kernel's masks go wrong."""
    if right.dim():
        for edge, index in (("row", (-1,) * max(right.dim() - 1, 1)), ("column", (..., -1))):
            wrong = right.clone()
            wrong[index] = _nonsense(right[index])
            yield f"nonsense in its last {edge if right.dim() > 1 else 'element'}", wrong


def _as_tensor(leaf: torch.Tensor | float) -> torch.Tensor:
    if not isinstance(leaf, torch.Tensor):
        return torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
    # Few operators know fp8 or FP4, so those are spoilt as bytes.
    return leaf.detach().view(torch.uint8 if leaf.is_floating_point() and leaf.itemsize == 1 else leaf.dtype)


def _nonsense(right: torch.Tensor) -> torch.Tensor:
    if not (right.is_floating_point() or right.is_complex()):
        # A checker may use them as indices, and one out of range would end its CUDA context.
        return (right == 0).to(right.dtype)
    largest = right.abs().nan_to_num(0.0, 0.0).max().item()
    return torch.full_like(right, -min(4 * largest + 1, torch.finfo(right.dtype).max))


def _echoing(expected: Any, given: torch.Tensor) -> Any:
    return tree_map_only(
        torch.Tensor, lambda part: given.to(part) if part.shape == given.shape else part, expected
    )


def _mean(part: torch.Tensor) -> float:
    # The mean of one number is the answer itself, which proves nothing.
    if part.numel() <= 1 or part.is_complex():
        return 1.0
    return part.double().nan_to_num_(0.0, 0.0, 0.0).mean().item()
