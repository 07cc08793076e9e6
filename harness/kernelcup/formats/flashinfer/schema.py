"""What a definition and its workloads say, in FlashInfer Trace or in SOL-ExecBench, which is a dialect of it.

Unknown keys are ignored, as they are there.
"""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from kernelcup.formats.flashinfer.axis_sizes import MAX_SIZE, evaluate_size

Size = Annotated[int, Meta(ge=0, le=MAX_SIZE)]
Bound = Annotated[float, Meta(ge=0, le=1e300)]
DType = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1",
    "float4_e2m1fn_x2", "int64", "int32", "int16", "int8", "bool",
]  # fmt: skip


class Axis(Struct):
    value: Size | None = None
    expression: str | None = None
    """With neither, each workload chooses the size."""


class TensorSpec(Struct):
    dtype: DType
    shape: list[str] | None = None
    """None for a Python scalar."""
    description: str | None = None

    def sized(self, sizes: Mapping[str, int]) -> list[int]:
        return [sizes[axis] if axis in sizes else int(axis) for axis in self.shape or ()]


class Definition(Struct):
    name: str
    axes: dict[str, Axis]
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    reference: str
    op_type: str = ""
    type: str = ""
    """The older name of `op_type`."""
    description: str | None = None
    custom_inputs_entrypoint: str | None = None

    @property
    def constants(self) -> dict[str, int]:
        return {name: axis.value for name, axis in self.axes.items() if axis.value is not None}

    def sizes(self, chosen: Mapping[str, int]) -> dict[str, int]:
        """Of every axis, from those that a workload chose."""
        sizes = {**chosen, **self.constants}
        for name, axis in self.axes.items():
            if axis.expression is not None:
                sizes[name] = evaluate_size(axis.expression, sizes)
            elif name not in sizes:
                raise ValueError(f"the workload gives no size for the axis `{name}`")
        return sizes

    @property
    def kind(self) -> str:
        return (self.op_type or self.type).strip().lower()


class RandomInput(Struct, tag="random"):
    pass


class ScalarInput(Struct, tag="scalar"):
    value: bool | Annotated[int, Meta(ge=-MAX_SIZE - 1, le=MAX_SIZE)] | float


class StoredInput(Struct, tag="safetensors"):
    path: str
    tensor_key: str


class CustomInput(Struct, tag="custom"):
    """Made by the definition's `custom_inputs_entrypoint`."""


class WorkloadTolerance(Struct):
    max_atol: Bound = 1e-2
    max_rtol: Bound = 1e-2
    required_matched_ratio: Annotated[float, Meta(ge=0, le=1)] = 0.99
    max_error_cap: Bound | None = None
    allow_negative_inf: bool = False


class Workload(Struct):
    axes: dict[str, Size]
    inputs: dict[str, RandomInput | ScalarInput | StoredInput | CustomInput] = {}
    uuid: str = ""
    tolerance: WorkloadTolerance | UnsetType = UNSET
    """Set in SOL-ExecBench, and only there."""

    def draws(self, name: str) -> bool:
        return isinstance(self.inputs.get(name, RandomInput()), RandomInput | CustomInput)
