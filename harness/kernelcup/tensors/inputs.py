"""Inputs may be any object, so they travel pickled. They only ever go from the judge to a worker."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch

from kernelcup.model.failure import Cause, Rejection


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A lambda, or an object of a notebook's own class, goes by value."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: object) -> tuple[int, bool] | None:
        # A Parameter pickles as a wrapper around a plain tensor, which then comes through here.
        if type(value) is not torch.Tensor:
            return None
        if value.layout is not torch.strided or value.is_nested:
            raise Rejection(
                Cause.UNSUPPORTED_TASK, "An input is sparse or nested, and only dense ones can be sent."
            )
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            # Only a tensor's memory travels, and that does not show a conjugation which torch has put off.
            self.tensors.append(value.resolve_conj().resolve_neg())
        return self._numbers[id(value)], value.requires_grad


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, identity: tuple[int, bool]) -> torch.Tensor:
        number, requires_grad = identity
        return self._tensors[number].requires_grad_(requires_grad)


def flatten_inputs(data: object) -> tuple[bytes, list[torch.Tensor]]:
    """Pickles the inputs with their tensors left out."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(data)
    return stream.getvalue(), pickler.tensors


def restore_inputs(pickled: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    return _Unpickler(pickled, tensors).load()


def are_equal(first: Any, second: Any) -> bool:
    (first_rest, first_tensors), (second_rest, second_tensors) = flatten_inputs(first), flatten_inputs(second)
    return first_rest == second_rest and all(
        torch.equal(_as_bytes(one), _as_bytes(other))
        for one, other in zip(first_tensors, second_tensors, strict=True)
    )


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    as_integers = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
    return as_integers.contiguous().flatten().view(torch.uint8)


def on_host(value: object) -> Any:
    """A copy, with all its tensors in the host's memory."""
    pickled, tensors = flatten_inputs(value)
    # Torch cannot copy every narrow dtype as itself.
    plain = (
        tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach() for tensor in tensors
    )
    copies = [
        copy.to("cpu", copy=True).view(tensor.dtype) for copy, tensor in zip(plain, tensors, strict=True)
    ]
    return restore_inputs(pickled, copies)
