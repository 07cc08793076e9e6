"""Holds a task's own code to its seed, since the rules draw a seed again whenever they need its values."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from kernelcup.correctness.answers import gap, sample, size_of
from kernelcup.correctness.survey import DRAWS_FOR_FEW
from kernelcup.tensors.inputs import are_equal, flatten_inputs
from kernelcup.tensors.poison import poison, watching_allocations

Drawn = TypeVar("Drawn")

# Two draws of one seed may differ by this share of their size, since a GPU adds in no fixed order.
MOST_DRIFT = 0.01
# A survey returns to its first draw once it has made its others.
REMEMBERED_DRAWS = DRAWS_FOR_FEW + 1


def drawn_twice(draw: Callable[[], Drawn], device: str) -> tuple[Drawn, Drawn] | None:
    """Gives None if the two differ, though `draw` sets a seed. What it leaves empty holds poison."""
    with contextlib.ExitStack() as stack:
        for place in {"cpu", device}:
            # Torch 2.9 raises if the judge is already filling empty buffers.
            with contextlib.suppress(RuntimeError):
                stack.enter_context(watching_allocations(torch.device(place), poison))
        first, second = draw(), draw()
        # The first draw may have filled a cache, and spent random numbers on that.
        is_seeded = _are_alike(first, second) or _are_alike(first := draw(), second)
    return (first, second) if is_seeded else None


def repeatable(draw: Callable[[int], Drawn], device: str) -> Callable[[int], Drawn]:
    """Makes `draw` give the same values for one seed, in tensors that the caller may change."""
    if not (draws := drawn_twice(lambda: draw(0), device)):
        # It has a generator of its own, so the latest draws are remembered.
        draw = functools.lru_cache(REMEMBERED_DRAWS)(draw)
        draws = draw(0), draw(0)
    is_kept = [
        isinstance(one, torch.Tensor) and one.data_ptr() == other.data_ptr()
        for one, other in zip(*map(tree_leaves, draws), strict=False)
    ]

    def with_copies(seed: int) -> Drawn:
        leaves, structure = tree_flatten(draw(seed))
        copies = [leaf.clone() if kept else leaf for leaf, kept in zip(leaves, is_kept, strict=True)]
        return tree_unflatten(copies, structure)  # type: ignore[no-any-return]

    return with_copies if any(is_kept) else draw


def _are_alike(first: object, second: object) -> bool:
    def numbers(drawn: object) -> str:
        return str([leaf for leaf in tree_leaves(drawn) if isinstance(leaf, int | float)])

    ones, others = flatten_inputs(first)[1], flatten_inputs(second)[1]
    return len(ones) == len(others) and all(map(_is_near, ones, others)) and numbers(first) == numbers(second)


def _is_near(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.shape != other.shape:
        return False
    one, other = sample(one.detach()), sample(other.detach())
    is_comparable = one.dtype != torch.float4_e2m1fn_x2
    return are_equal(one, other) or (is_comparable and gap(one, other).rms <= MOST_DRIFT * size_of(one))
