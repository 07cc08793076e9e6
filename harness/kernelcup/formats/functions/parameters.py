"""Finds the function's counterpart of each of the reference's parameters.

A norm's running statistics count as parameters. Other buffers do not, since they may be masks or tables that
each side rightly lays out in its own way, and sharing one would hide a wrong one.
"""

import re
from typing import NamedTuple

import torch
from typing_extensions import Self

Tensors = dict[str, torch.Tensor]

MARKED_VALUES = 64
VARIANCE = "running_var"


class TensorMark(NamedTuple):
    """Enough of a tensor to recognise its values in another process."""

    shape: torch.Size
    dtype: torch.dtype
    values: list[float]

    @classmethod
    def of(cls, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> Self:
        # Torch cannot copy every narrow dtype as itself.
        plain = tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
        some = plain.flatten()[:: tensor.numel() // MARKED_VALUES | 1].cpu()
        dtype = dtype or tensor.dtype
        return cls(tensor.shape, dtype, (some.to(dtype) if dtype.itemsize > 1 else some).tolist())


def is_statistic(name: str) -> bool:
    return bool(re.search(rf"\b(running_mean|{VARIANCE})\b", name))


def with_statistics(parameters: Tensors, buffers: Tensors) -> Tensors:
    return parameters | {name: tensor for name, tensor in buffers.items() if is_statistic(name)}


def counterparts(marks: dict[str, TensorMark], parameters: Tensors, buffers: Tensors) -> Tensors:
    """For each mark, the function's tensor of the same name, or else of the same values."""
    named = with_statistics(parameters, buffers)
    found = {name: named[name] for name in marks if name in named and named[name].shape == marks[name].shape}
    for name, mark in marks.items():
        # Untrained statistics are ones and zeros, as many a buffer of another meaning is.
        if name in found or (is_statistic(name) and len(set(mark.values)) == 1):
            continue
        for tensor in (buffers if is_statistic(name) else parameters).values():
            is_free = tensor.shape == mark.shape and not any(tensor is other for other in found.values())
            if is_free and TensorMark.of(tensor, mark.dtype) == mark:
                found[name] = tensor
                break
    return found
