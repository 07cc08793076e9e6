"""Gives a reference and a function that draws its inputs the functions of a task's reference.py."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kernelcup.correctness.answers import Named
from kernelcup.correctness.match import Match, ToleranceCheck
from kernelcup.formats.functions import calls, cases
from kernelcup.formats.functions.calls import Call
from kernelcup.formats.functions.drawing import Drawer
from kernelcup.formats.functions.tolerances import compare
from kernelcup.model.failure import Cause
from kernelcup.tensors.inputs import are_equal


class Arranged(Named):
    """An answer with zeros in place of the gradients that are None, since the two mean the same."""

    absent: Collection[str] = ()


class FunctionProblem:
    def __init__(self, reference_file: str) -> None:
        drawer = Drawer(Path(reference_file).parent / cases.CODE_FOLDER)
        self.generate_input, self.ref_kernel = drawer.draw, drawer.right_answer
        self.check_implementation = ToleranceCheck(
            self.ref_kernel,
            _compare,
            arrange=_arranged,
            advice_on_noise=" (a module's `eval()` turns dropout off)",
            is_gradient=lambda name: name.startswith(calls.gradient_name("")),
        )

    def check_inputs(self, before: Call, after: Call) -> Match:
        for name, tensor in before.tensors.items():
            if name in before.overwritable or are_equal(tensor, after.tensors[name]):
                continue
            # The reference may write only for some values, which the plan did not meet.
            part = calls.written_name(name)
            writing = replace(before, written=(name,), overwritable=tuple(before.tensors))
            right = self.ref_kernel(writing).get(part)
            if right is None or are_equal(tensor, right):
                message = (
                    f"It changes {name}, which the reference leaves alone. If it is meant to, say so with "
                    f"`in_place=[{calls.argument_of(name)!r}]`."
                )
                return Match(False, message, cause=Cause.CHANGED_INPUT)
            match = compare(before, Named({part: after.tensors[name]}), Named({part: right}))
            if not match.passed:
                return match
        return Match(True)


def _arranged(call: Call, answer: Any) -> Any:
    if not isinstance(answer, dict):
        return answer
    sources = {calls.gradient_name(name): call.tensors[name] for name in call.differentiated}
    absent = [name for name in sources if name in answer and answer[name] is None]
    arranged = Arranged(answer | {name: torch.zeros_like(sources[name]) for name in absent})
    arranged.absent = absent
    return arranged


def _compare(call: Call, got: Any, expected: Named) -> Match:
    match = compare(call, got, expected)
    name = match.mismatch.output if match.mismatch else None
    if name in getattr(got, "absent", ()):
        message = f"{name} is None, where the reference's is not zero."
    elif name in getattr(expected, "absent", ()):
        message = f"{name} is not zero, where the reference has none. "
        message += "Look for a missing `detach`, or name the inputs that matter in `backward`."
    else:
        return match
    return Match(False, message, match.accuracy, match.cause, match.mismatch)
