"""Gives a FlashInfer definition the functions of a task's reference.py."""

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import torch
from safetensors import safe_open

from kernelcup.correctness.answers import is_wide_float
from kernelcup.correctness.match import BrokenReference, Match, Tolerance, ToleranceCheck, match_outputs
from kernelcup.formats.flashinfer.schema import Definition, ScalarInput, StoredInput, TensorSpec, Workload
from kernelcup.model.failure import Cause

Outputs = dict[str, Any]

TOLERANCE = Tolerance(rtol=1e-2, atol=1e-2, same_dtype=True, either=True)
MOE_SHARE_REQUIRED = 0.95


class DefinedProblem:
    def __init__(self, reference: ModuleType) -> None:
        folder = Path(str(reference.__file__)).parent
        self._definition = msgspec.json.decode((folder / "definition.json").read_bytes(), type=Definition)
        self._stored = msgspec.json.decode((folder / "stored.json").read_bytes(), type=dict[str, str])
        self._reference = reference
        self.output_names = list(self._definition.outputs)

    @property
    def check_implementation(self) -> Callable[[Any, Any], Match]:
        return ToleranceCheck(
            self.ref_kernel, self._check, lambda data, answer: self._by_name(answer, _device(data))
        )

    def generate_input(self, workload: object, seed: int, device: str, **axes: int) -> tuple[Any, ...]:
        given = msgspec.convert(workload, Workload).inputs
        sizes, generator = self._definition.sizes(axes), torch.Generator(device).manual_seed(seed)
        data: list[Any] = []
        for name, spec in self._definition.inputs.items():
            match given.get(name):
                case ScalarInput(value):
                    data.append(value)
                case StoredInput(path, key):
                    with safe_open(self._stored[path], framework="pt") as stored:
                        data.append(_as_declared(stored.get_tensor(key), name, spec, sizes).to(device))
                case _:
                    tensor = self._draw(name, spec, spec.sized(sizes), generator)
                    data.append(tensor.item() if spec.shape is None else tensor)
        return tuple(data)

    def ref_kernel(self, data: tuple[Any, ...]) -> Any:
        with torch.no_grad():
            return self._reference.run(*data)

    def allocate_outputs(self, data: tuple[Any, ...]) -> list[torch.Tensor]:
        sizes = self._definition.constants
        for spec, value in zip(self._definition.inputs.values(), data, strict=True):
            sizes.update(zip(spec.shape or (), getattr(value, "shape", ()), strict=False))
        return [
            torch.empty(spec.sized(sizes), dtype=dtype_of(spec), device=_device(data))
            for spec in self._definition.outputs.values()
        ]

    def _check(self, data: tuple[Any, ...], got: Any, expected: Any) -> Match:
        if not isinstance(expected, dict) or not expected:
            raise BrokenReference("its reference does not return the outputs that it declares")
        match = self._compare(data, got, expected)
        for name, tensor in expected.items() if match.cause is Cause.WRONG_DTYPE else ():
            if tensor.dtype != dtype_of(spec := self._definition.outputs[name]):
                raise BrokenReference(f"it declares `{name}` as {spec.dtype}, and returns {tensor.dtype}")
        return match

    def _draw(
        self, name: str, spec: TensorSpec, shape: list[int], generator: torch.Generator
    ) -> torch.Tensor:
        dtype, empty = dtype_of(spec), functools.partial(torch.empty, shape, device=generator.device)
        if dtype == torch.float4_e2m1fn_x2:
            return empty(dtype=torch.uint8).random_(generator=generator).view(dtype)
        if is_wide_float(dtype):
            return empty(dtype=dtype).normal_(generator=generator)
        if dtype.is_floating_point:
            return empty(dtype=torch.float32).normal_(generator=generator).clamp_(-2, 2).to(dtype)
        low, high = {torch.bool: (0, 2), torch.int8: (-128, 128)}.get(dtype, (-1024, 1024))
        return empty(dtype=dtype).random_(low, high, generator=generator)

    def _compare(self, data: tuple[Any, ...], got: Any, expected: Outputs) -> Match:
        is_moe = self._definition.kind == "moe" or "moe_fp8_block_scale" in self._definition.name
        tolerance = TOLERANCE._replace(share_required=MOE_SHARE_REQUIRED) if is_moe else TOLERANCE
        match = match_outputs(got, expected, tolerance)
        # The matcher lets an infinity equal an infinity. This rule does not.
        if match.passed and any(tensor.float().isinf().any() for tensor in got.values()):
            return Match(False, "the output holds an infinity, which FlashInfer's rule forbids")
        return match

    def _by_name(self, output: Any, device: torch.device) -> Any:
        """An output that cannot be given the declared names is returned as it is, and fails."""
        specs = self._definition.outputs
        if not isinstance(output, dict):
            parts = output if isinstance(output, tuple | list) else [output]
            if len(parts) != len(specs):
                return output
            output = dict(zip(specs, parts, strict=True))
        return {
            name: torch.tensor(part, dtype=dtype_of(specs[name]), device=device)
            if isinstance(part, int | float)
            else part
            for name, part in output.items()
            if name in specs
        }


def dtype_of(spec: TensorSpec) -> torch.dtype:
    return torch.float4_e2m1fn_x2 if spec.dtype == "float4_e2m1" else getattr(torch, spec.dtype)


def _device(data: tuple[Any, ...]) -> torch.device:
    return next((value.device for value in data if isinstance(value, torch.Tensor)), torch.device("cpu"))


def _as_declared(tensor: torch.Tensor, name: str, spec: TensorSpec, sizes: dict[str, int]) -> torch.Tensor:
    shape = spec.sized(sizes)
    if list(tensor.shape) != shape or tensor.dtype != dtype_of(spec):
        raise ValueError(
            f"the stored `{name}` is {tensor.dtype} {list(tensor.shape)}, not {spec.dtype} {shape}"
        )
    return tensor
