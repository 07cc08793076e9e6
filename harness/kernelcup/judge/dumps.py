"""The call that failed, for its author to look at."""

from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

import torch

from kernelcup.judge.problem import Problem
from kernelcup.tensors.inputs import flatten_inputs, restore_inputs


class FailedCall(NamedTuple):
    inputs: Callable[[], Any]
    """Draws them again, as they were before the call."""
    has_returned: bool = False
    output: Any = None

    def save(self, problem: Problem, files: Mapping[str, BinaryIO]) -> None:
        """Leaves a file empty if there is no such part."""
        torch.save(_on_host(self.inputs()), files["inputs"])
        if self.has_returned:
            torch.save(_on_host(self.output), files["output"])
        if problem.has_reference:
            torch.save(_on_host(problem.reference(self.inputs())), files["expected"])


def _on_host(value: object) -> Any:
    pickled, tensors = flatten_inputs(value)
    # Torch cannot copy every narrow dtype as itself.
    plain = (
        tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach() for tensor in tensors
    )
    copies = [
        copy.to("cpu", copy=True).view(tensor.dtype) for copy, tensor in zip(plain, tensors, strict=True)
    ]
    return restore_inputs(pickled, copies)
