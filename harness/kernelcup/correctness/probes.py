"""Probes: a task's own inputs, transformed so that a kernel which computes another function shows it.

Each keeps zeros and symmetry, so a triangular matrix stays triangular and a symmetric one symmetric. An
axis whose halves are equal keeps them so.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from kernelcup.correctness.answers import is_wide_float, pieces, sample
from kernelcup.tensors.inputs import flatten_inputs

STEPS = 8


class UnfitProbe(Exception):
    """The task's own reference cannot take this probe or trial, whose name is the argument."""


class HoldsParameters(ABC):
    """Inputs that include a module's parameters. No probe changes those, since a module may prepack them."""

    @abstractmethod
    def without_parameters(self) -> object: ...


class Probe(NamedTuple):
    change: Callable[[torch.Tensor, int], object]
    """Works in place, from a seed."""
    description: str
    finds: str


def _signed(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    for (piece,) in pieces(tensor):
        # The cosine is so quick that it is as good as a random factor, and yet equal values stay equal.
        piece.mul_((piece.float() * 997).cos_().mul_(2))
    return tensor


def _uneven(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    for axis, length in enumerate(tensor.shape):
        if _repeats_itself(tensor, axis):
            continue
        # Axes of one length get the same steps, for the sake of symmetry. They rise, so no half is typical.
        steps = 0.25 + 1.5 * torch.rand(STEPS, generator=torch.Generator().manual_seed(seed + length))
        factors = steps.sort().values.to(tensor)[torch.arange(length, device=tensor.device) * STEPS // length]
        tensor.movedim(axis, -1).mul_(factors)
    return tensor


def _repeats_itself(tensor: torch.Tensor, axis: int) -> bool:
    """A table of rotary angles holds the same half twice, and kernels rightly read only the first."""
    last_row = tensor.movedim(axis, -1)[(-1,) * (tensor.dim() - 1)]
    first, second = last_row.tensor_split(2)
    return torch.equal(first, second) and bool(first.min() < first.max())


PROBES = {
    "signed": Probe(
        _signed, "each input x becomes 2x·cos(997x), of either sign", "a missing negative branch"
    ),
    "large": Probe(
        lambda tensor, seed: _signed(tensor, seed).mul_(20),
        "each input x becomes 40x·cos(997x), of either sign",
        "a missing clamp, or an exponential that overflows",
    ),
    "uneven": Probe(
        _uneven,
        "each axis of each input is scaled in eight rising steps, between 0.25 and 1.75",
        "a part of an input that is taken for the whole, or an answer that is stored",
    ),
    "loud": Probe(
        lambda tensor, seed: _uneven(tensor, seed).mul_(1000),
        "each axis of each input is scaled in eight steps, and the whole by 1000",
        "an answer that ignores the input",
    ),
}
# The loud probe is only for models so deep that no other moves their answer.
USUAL_PROBES = ("signed", "large", "uneven")


def apply_probe(name: str, data: object, seed: int) -> None:
    for tensor in measurements_in(data):
        # A broadcast axis holds each element once.
        once = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        PROBES[name].change(once, seed)


def measurements_in(data: object) -> list[torch.Tensor]:
    """The inputs that a probe changes."""
    probed = data.without_parameters() if isinstance(data, HoldsParameters) else data
    return measurements_among(flatten_inputs(probed)[1])


def measurements_among(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Leaves out labels, masks and indices, even if they are stored as floats."""
    floats = (tensor.detach() for tensor in tensors if is_wide_float(tensor.dtype) and tensor.dim())
    return [tensor for tensor in floats if not torch.equal(some := sample(tensor), some.round())]
