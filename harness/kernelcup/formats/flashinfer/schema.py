"""What a definition and its workloads say, in FlashInfer Trace or in SOL-ExecBench, which is a dialect of it.

Unknown keys are ignored, as they are there.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

MAX_SIZE = 2**63 - 1
MAX_EXPRESSION_CHARACTERS = 400

_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    # Any larger power is too large as well, and would take for ever.
    ast.Pow: lambda base, exponent: base ** min(exponent, 64),
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}

AxisSize = Annotated[int, Meta(ge=0, le=MAX_SIZE)]
Bound = Annotated[float, Meta(ge=0, le=1e300)]
DType = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1",
    "float4_e2m1fn_x2", "int64", "int32", "int16", "int8", "bool",
]  # fmt: skip


class Axis(Struct):
    value: AxisSize | None = None
    expression: str | None = None
    """An axis with neither a value nor an expression gets its size from each workload."""


class TensorSpec(Struct):
    dtype: DType
    shape: list[str] | None = None
    """A Python scalar has no shape."""
    description: str | None = None

    def sized(self, sizes: Mapping[str, int]) -> list[int]:
        return [sizes[axis] if axis in sizes else int(axis) for axis in self.shape or ()]


class Definition(Struct):
    name: Annotated[str, Meta(min_length=1)]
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
        """Works out the size of every axis from those that a workload chose."""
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
    """The input is made by the definition's `custom_inputs_entrypoint`."""


class WorkloadTolerance(Struct):
    max_atol: Bound = 1e-2
    max_rtol: Bound = 1e-2
    required_matched_ratio: Annotated[float, Meta(ge=0, le=1)] = 0.99
    max_error_cap: Bound | None = None
    allow_negative_inf: bool = False


class Workload(Struct):
    axes: dict[str, AxisSize]
    inputs: dict[str, RandomInput | ScalarInput | StoredInput | CustomInput] = {}
    uuid: str = ""
    tolerance: WorkloadTolerance | UnsetType = UNSET
    """Only SOL-ExecBench's workloads have a tolerance."""

    def draws(self, name: str) -> bool:
        return isinstance(self.inputs.get(name, RandomInput()), RandomInput | CustomInput)


def evaluate_size(expression: str, sizes: Mapping[str, int]) -> int:
    """Works out arithmetic over other axes without running code, or raises `ValueError`."""
    if len(expression) > MAX_EXPRESSION_CHARACTERS:
        raise ValueError(f"an expression may have {MAX_EXPRESSION_CHARACTERS} characters")
    try:
        value = _evaluate(ast.parse(expression.strip(), mode="eval").body, sizes)
        if value < 0 or value != int(value):
            raise ValueError(f"it comes to {value}")
    except (SyntaxError, ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"`{expression}` is not a size: {error}") from None
    return int(value)


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> float:
    match node:
        case ast.Constant(int() | float() as number):
            value = number
        case ast.Name(name) if name in sizes:
            value = sizes[name]
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            value = _OPERATORS[type(operation)](_evaluate(left, sizes), _evaluate(right, sizes))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(operand, sizes))
        case _:
            raise ValueError(f"`{ast.unparse(node)}` is neither arithmetic nor an earlier axis")
    if abs(value) > MAX_SIZE:
        raise ValueError("it is too large")
    return value
