"""The call that failed, for its author to look at."""

from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

import torch

from kernelcup.judge.problem import Problem
from kernelcup.tensors.inputs import on_host


class FailedCall(NamedTuple):
    inputs: Callable[[], Any]
    """Draws them again, as they were before the call."""
    has_returned: bool = False
    output: Any = None

    def save(self, problem: Problem, files: Mapping[str, BinaryIO]) -> None:
        """Leaves a file empty if there is no such part."""
        torch.save(on_host(self.inputs()), files["inputs"])
        if self.has_returned:
            torch.save(on_host(self.output), files["output"])
        if problem.has_reference:
            torch.save(on_host(problem.reference(self.inputs())), files["expected"])
