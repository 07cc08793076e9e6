"""Gives a SOL-ExecBench problem the functions of a task's reference.py."""

import math
import re
from typing import Any

import msgspec
import torch

from kernelcup.correctness.answers import is_wide_float
from kernelcup.correctness.match import BrokenReference, Match, Tolerance, match_outputs
from kernelcup.formats.flashinfer.checker import DefinedProblem, Outputs, dtype_of
from kernelcup.formats.flashinfer.schema import CustomInput, TensorSpec, Workload, WorkloadTolerance
from kernelcup.tensors.poison import almost_zeros, is_unwritten

DECAY_RANGES = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "A_cumsum": (-0.1, 0.0), "g": (-5.0, 0.0)}
BINARY_MASKS = ("x_mask", "text_mask", "aspect_ratio_mask", "drop_mask", "attention_mask")
BINARY_WORDS = ("binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked")
# Halfway between the magnitudes that FP4 can hold.
FP4_STEPS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


class Inputs(tuple[Any, ...]):
    """A call's arguments, with what else its workload settles."""

    tolerance: WorkloadTolerance
    destinations: list[torch.Tensor]
    """They are as good as zeroed, as theirs are, before the clock starts."""


class SolProblem(DefinedProblem):
    def generate_input(self, workload: object, seed: int, device: str, **axes: int) -> Inputs:
        load, sizes = msgspec.convert(workload, Workload), self._definition.sizes(axes)
        if CustomInput() in load.inputs.values():
            make = getattr(self._reference, self._definition.custom_inputs_entrypoint or "")
            made = make(sizes, torch.device(device))
            values = (made[name] for name in self._definition.inputs)
            data = Inputs(value.to(device) if torch.is_tensor(value) else value for value in values)
        else:
            data = Inputs(super().generate_input(workload, seed, device, **axes))
        data.tolerance = load.tolerance or WorkloadTolerance()
        data.destinations = [
            almost_zeros(torch.empty(spec.sized(sizes), dtype=dtype_of(spec), device=device))
            for spec in self._definition.outputs.values()
        ]
        return data

    def ref_kernel(self, data: tuple[Any, ...]) -> Any:
        # A backward problem's reference may use autograd.
        return self._reference.run(*data)

    def allocate_outputs(self, data: tuple[Any, ...]) -> list[torch.Tensor]:
        assert isinstance(data, Inputs)
        return data.destinations

    def _draw(
        self, name: str, spec: TensorSpec, shape: list[int], generator: torch.Generator
    ) -> torch.Tensor:
        dtype = dtype_of(spec)
        if dtype == torch.float4_e2m1fn_x2:
            return _as_fp4(torch.randn(shape, generator=generator, device=generator.device))
        if spec.shape is None or not is_wide_float(dtype):
            return super()._draw(name, spec, shape, generator)
        values = torch.randn(shape, dtype=dtype, generator=generator, device=generator.device)
        return _fit_to_role(values, name, (spec.description or "").lower(), generator)

    def _compare(self, data: tuple[Any, ...], got: Any, expected: Outputs) -> Match:
        assert isinstance(data, Inputs)
        rule = data.tolerance

        def tolerance_of(name: str, right: torch.Tensor) -> Tolerance:
            # An element that is to stay zero need not be written, even if no error at all is allowed.
            least = almost_zeros(torch.empty(1, dtype=right.dtype)).item() if right.itemsize > 1 else 0
            atol = max(rule.max_atol, least)
            return Tolerance(rule.max_rtol, atol, same_dtype=True, share_required=rule.required_matched_ratio)

        match = match_outputs(got, expected, tolerance_of)
        for name in expected if match.passed else ():
            written = got[name].float().masked_fill(is_unwritten(got[name]), 0)
            if flaw := _flaw(written, expected[name].float(), rule):
                return Match(False, f"`{name}` {flaw}.", match.accuracy)
        return match


def _flaw(got: torch.Tensor, expected: torch.Tensor, rule: WorkloadTolerance) -> str | None:
    """What fails an output, however many of its elements match."""
    if (expected.isposinf() if rule.allow_negative_inf else expected.isinf()).any():
        raise BrokenReference("its reference returns an infinity that the workload does not allow")
    if not torch.equal(got.isinf(), expected.isinf()):
        return "is finite where the reference is minus infinity"
    if expected.any() and not got.any():
        return "is all zeros, and the reference is not"
    if rule.max_error_cap is not None and ((got - expected).abs() > rule.max_error_cap).any():
        return f"has an error above the workload's max_error_cap of {rule.max_error_cap:g}"
    return None


def _fit_to_role(normal: torch.Tensor, name: str, about: str, generator: torch.Generator) -> torch.Tensor:
    """Turns a normal draw into what a tensor of that name would hold in a model. The first rule wins."""
    is_matrix = normal.dim() > 1
    if norm := re.search(r"norm\d*_(weight|bias)$", name):
        return normal.fill_(norm[1] == "weight")
    is_causal = name in ("attention_mask", "causal_mask") or ("attention mask" in about and "causal" in about)
    if is_causal and is_matrix and normal.shape[-1] == normal.shape[-2]:
        return normal.fill_(torch.finfo(normal.dtype).min).triu_(1)
    if name in BINARY_MASKS or (name.endswith("_mask") and any(word in about for word in BINARY_WORDS)):
        return normal.random_(2, generator=generator)
    if rotary := re.fullmatch(r"(cos|sin)(?:_cached)?|rope_(cos|sin)", name):
        angles = normal.clamp_(-math.pi, math.pi)
        return angles.cos_() if "cos" in rotary.groups() else angles.sin_()
    if re.search(r"(^|_)(r?std|var)\d*$|^variance\d*$|_variance$", name):
        return normal.abs_().add_(0.1)
    if name in DECAY_RANGES:
        steps = normal.uniform_(*DECAY_RANGES[name], generator=generator)
        return steps.cumsum(-1) if name == "A_cumsum" else steps
    is_softmax = "softmax" in about and "output" in about
    if is_softmax or name in ("attn_weights", "attention_weights", "routing_weights"):
        return normal.softmax(-1)
    if is_matrix and re.search(r"(^weight|_weights?|_projs?|_weight_matrix)\d*$", name):
        return normal.div_(math.sqrt(normal.shape[-1]))
    return normal


def _as_fp4(values: torch.Tensor) -> torch.Tensor:
    """Two to a byte, the first in the low half, so the last axis is half as long."""
    codes = torch.bucketize(values.abs(), values.new_tensor(FP4_STEPS)) + 8 * (values < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(torch.float4_e2m1fn_x2)
