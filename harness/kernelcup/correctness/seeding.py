"""Holds a task's own code to its seed, since the rules draw a seed again whenever they need its values."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from kernelcup.correctness.answers import copied, gap, sample, sampled, size_of
from kernelcup.correctness.survey import DRAWS_FOR_FEW
from kernelcup.tensors.inputs import are_equal, flatten_inputs
from kernelcup.tensors.poison import poison, watching_allocations

Drawn = TypeVar("Drawn")

# Two draws of one seed may differ by this share of their size, since a GPU adds in no fixed order.
MOST_SCATTER = 0.01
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


class Repeatable(Generic[Drawn]):
    """Makes a function give the same values for one seed, in tensors that the caller may change."""

    def __init__(self, draw: Callable[[int], Drawn], device: str) -> None:
        storages: list[weakref.ref[torch.UntypedStorage]] = []

        def draw_samples() -> object:
            drawn = draw(0)
            storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in flatten_inputs(drawn)[1])
            return sampled(drawn)

        # With a generator of its own, it gives a seed's values again only if they are remembered.
        is_seeded = drawn_twice(draw_samples, device) is not None
        self._draw = functools.lru_cache(0 if is_seeded else REMEMBERED_DRAWS)(draw)
        # Memory that outlives a draw is that of a global tensor.
        self._copies = not is_seeded or any(storage() is not None for storage in storages)

    def __call__(self, seed: int) -> Drawn:
        drawn = self._draw(seed)
        return copied(drawn) if self._copies else drawn

    def forget(self) -> None:
        self._draw.cache_clear()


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
    return are_equal(one, other) or (is_comparable and gap(one, other).rms <= MOST_SCATTER * size_of(one))
