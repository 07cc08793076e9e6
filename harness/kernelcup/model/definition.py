"""What a FlashInfer Trace definition and its workloads say. Unknown keys are ignored, as they are there."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Size = Annotated[int, Meta(ge=0)]
DType = Literal[
    "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1",
    "int64", "int32", "int16", "int8", "bool",
]  # fmt: skip


class Axis(Struct):
    value: Size | None = None
    """None where each workload chooses it."""


class TensorSpec(Struct):
    dtype: DType
    shape: list[str] | None = None
    """None for a Python scalar."""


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

    @property
    def kind(self) -> str:
        return (self.op_type or self.type).strip().lower()


class RandomInput(Struct, tag="random"):
    pass


class ScalarInput(Struct, tag="scalar"):
    value: bool | int | float


class StoredInput(Struct, tag="safetensors"):
    path: str
    tensor_key: str


class Workload(Struct):
    axes: dict[str, Size]
    inputs: dict[str, RandomInput | ScalarInput | StoredInput] = {}
    uuid: str = ""

    def draws(self, name: str) -> bool:
        return isinstance(self.inputs.get(name, RandomInput()), RandomInput)
