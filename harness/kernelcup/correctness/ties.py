"""Indices may differ from the reference's where the values that they point to are equal."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelcup.correctness.answers import Parts, unequal_integers
from kernelcup.correctness.dispatching import Interception

CHOOSING = frozenset({"argmax", "argmin", "max", "min", "median", "kthvalue", "mode", "topk", "sort"})


class Choice(NamedTuple):
    """Indices that an operator of the reference chose, along one axis of `values`."""

    values: torch.Tensor
    indices: torch.Tensor
    axis: int
    is_ordered: bool

    def allows(self, got: torch.Tensor, expected: torch.Tensor) -> bool:
        rows = self.indices.numel() // self.indices.shape[self.axis]
        # A reference may keep only the first few of the indices that it has sorted.
        kept = self.indices.narrow(self.axis, 0, min(expected.numel() // rows, self.indices.shape[self.axis]))
        if kept.numel() != expected.numel() or not torch.equal(kept, expected.reshape(kept.shape).to(kept)):
            return False
        chosen = got.reshape(kept.shape).to(kept)
        is_in_range = 0 <= chosen.min() <= chosen.max() < self.values.shape[self.axis]
        if not is_in_range or not chosen.sort(self.axis).values.diff(dim=self.axis).all():
            return False
        found = [self.values.gather(self.axis, indices) for indices in (chosen, kept)]
        return torch.equal(*(found if self.is_ordered else [some.sort(self.axis).values for some in found]))


def tied_parts(run_reference: Callable[[], object], got: object, expected: object) -> Parts:
    """The integer parts of `got` that differ from the expected ones by ties alone."""
    differing, listening = list(unequal_integers(got, expected)), _Listening()
    if differing:
        with listening:
            run_reference()
    return {
        name: part.to(right)
        for name, part, right in differing
        if any(choice.allows(part, right) for choice in listening.choices)
    }


class _Listening(Interception):
    def __init__(self) -> None:
        super().__init__()
        self.choices: list[Choice] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name not in CHOOSING or not (isinstance(result, tuple) or name.startswith("arg")):
            return result
        parameters = func._schema.arguments
        given = {parameter.name: parameter.default_value for parameter in parameters}
        given |= dict(zip(given, args, strict=False)) | (kwargs or {})
        values, indices = given["self"], result[1] if isinstance(result, tuple) else result
        values, axis = (values.flatten(), 0) if given["dim"] is None else (values, given["dim"])
        # A stable sort says itself how ties are broken.
        if values.numel() and values.dim() and indices.numel() and not given.get("stable"):
            shape = [-1 if other == axis % values.dim() else size for other, size in enumerate(values.shape)]
            self.choices.append(Choice(values, indices.reshape(shape), axis, given.get("sorted", True)))
        return result
