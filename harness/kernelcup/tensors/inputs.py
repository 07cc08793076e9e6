"""Inputs may be any object, so they travel pickled. They only ever go from the judge to a worker."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch


def flatten_inputs(data: object) -> tuple[bytes, list[torch.Tensor]]:
    """Pickles the inputs with their tensors left out."""
    tensors: list[torch.Tensor] = []
    numbers: dict[int, int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> tuple[int, bool] | None:
            # A Parameter pickles as a wrapper around a plain tensor, which then comes through here.
            if type(value) is not torch.Tensor:
                return None
            if id(value) not in numbers:
                numbers[id(value)] = len(tensors)
                tensors.append(value)
            return numbers[id(value)], value.requires_grad

    stream = io.BytesIO()
    Pickler(stream).dump(data)
    return stream.getvalue(), tensors


def restore_inputs(pickled: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, identity: tuple[int, bool]) -> torch.Tensor:
            number, requires_grad = identity
            return tensors[number].requires_grad_(requires_grad)

    return Unpickler(io.BytesIO(pickled)).load()
