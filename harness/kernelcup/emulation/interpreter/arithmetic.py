"""Makes the interpreter compute as a GPU does. It holds bf16 and fp8 as integers, and would add them so."""

import ctypes
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

HELD_AS_BITS = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
TF32_DROPPED_BITS = 13
# Triton gives no smaller tile to the tensor cores.
TENSOR_CORE_ROWS = 16
# A program that has read the same atomic this often in a row is waiting for another.
MAX_SPINS = 2000


def install(on_program: Callable[[], None]) -> None:
    builder = interpreter.interpreter_builder
    builder.__class__, builder.on_program = _Builder, on_program
    # These checks take two fifths of the time, and outside Triton's debug mode their results are dropped.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    for operations, names in ((interpreter.ReduceOps, ["sum"]), (interpreter.ScanOps, ["cumsum", "cumprod"])):
        for name in names:
            setattr(operations, name, _accumulating_in_fp32(getattr(operations, name)))
    convert = interpreter._implicit_cvt

    def as_argument(value: object) -> object:
        # A float reaches a GPU as fp32, and so widens what it is multiplied with.
        return interpreter.interpreter_semantic.to_tensor(value) if type(value) is float else convert(value)

    interpreter._implicit_cvt = as_argument
    # A GPU overflows in silence, as it does in every masked-off lane.
    numpy.seterr(all="ignore")


def _is_bits(handle: Any) -> bool:
    return handle.dtype.scalar.name in HELD_AS_BITS


def _widened(handle: Any) -> Any:
    if not _is_bits(handle):
        return handle
    values = torch.from_numpy(handle.data.copy()).view(HELD_AS_BITS[handle.dtype.scalar.name])
    return TensorHandle(values.float().numpy(), tl.float32)


def _rounded(values: Any, dtype: Any) -> Any:
    held_as = interpreter._get_np_dtype(dtype)
    if (narrow := HELD_AS_BITS.get(dtype.name)) is None:
        return TensorHandle(values.astype(held_as), dtype)
    wide = torch.from_numpy(numpy.array(values, dtype=numpy.float32))
    if narrow.itemsize == 1:
        wide = wide.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    return TensorHandle(wide.to(narrow).view(getattr(torch, held_as.name)).numpy(), dtype)


def _in_fp32(operation: Callable[..., Any]) -> Callable[..., Any]:
    def widening(builder: Any, *operands: Any) -> Any:
        narrow = [operand for operand in operands if isinstance(operand, TensorHandle) and _is_bits(operand)]
        wide = [_widened(operand) if isinstance(operand, TensorHandle) else operand for operand in operands]
        result = operation(builder, *wide)
        # A comparison comes labelled with its operands' dtype, and would be broadcast as that.
        if result.data.dtype == bool:
            return TensorHandle(result.data, tl.int1)
        return _rounded(result.data, narrow[0].dtype) if narrow else result

    return widening


def _accumulating_in_fp32(accumulate: Callable[..., Any]) -> Callable[..., Any]:
    def widening(operations: Any, block: Any) -> Any:
        if not (block.dtype.is_bf16() or block.dtype.is_fp16()):
            return accumulate(operations, block)
        semantic = interpreter.interpreter_semantic
        result = accumulate(operations, semantic.cast(block, tl.float32))
        if isinstance(result, list):
            return [semantic.cast(part, block.dtype) for part in result]
        return semantic.cast(result, block.dtype)

    return widening


def _as_tf32(handle: Any) -> Any:
    half, dropped = 1 << (TF32_DROPPED_BITS - 1), (1 << TF32_DROPPED_BITS) - 1
    rounded = ((handle.data.view(numpy.int32) + half) & ~dropped).view(numpy.float32)
    return TensorHandle(numpy.where(numpy.isfinite(handle.data), rounded, handle.data), tl.float32)


class _Builder(InterpreterBuilder):  # type: ignore[misc]
    binary_op = _in_fp32(InterpreterBuilder.binary_op)
    unary_op = _in_fp32(InterpreterBuilder.unary_op)
    ternary_op = _in_fp32(InterpreterBuilder.ternary_op)
    create_fma = _in_fp32(InterpreterBuilder.create_fma)
    _last_poll: object = None
    _spins = 0

    def set_grid_idx(self, *index: int) -> None:
        self.on_program()
        super().set_grid_idx(*index)

    def get_bf16(self, value: float) -> Any:
        return _rounded([value], tl.bfloat16)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return _rounded(_widened(source).data, dtype.scalar)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        is_known = all(t.name in HELD_AS_BITS or not t.is_fp8() for t in (source.dtype.scalar, dtype.scalar))
        if is_known and rounding != ir.ROUNDING_MODE.RTZ:
            return self.cast_impl(source, dtype)
        return super().create_fp_to_fp(source, dtype, rounding)

    def create_dot(self, left: Any, right: Any, total: Any, precision: Any, *rest: Any) -> Any:
        is_tile = min(*left.data.shape[-2:], right.data.shape[-1]) >= TENSOR_CORE_ROWS
        if left.data.dtype == numpy.float32 and precision == ir.INPUT_PRECISION.TF32 and is_tile:
            left, right = _as_tf32(left), _as_tf32(right)
        return super().create_dot(_widened(left), _widened(right), total, precision, *rest)

    def create_atomic_rmw(self, operation: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        if _is_bits(values):
            return self._add_one_by_one(operation, pointers, values, mask)
        return self._polled(pointers, super().create_atomic_rmw(operation, pointers, values, mask, *rest))

    def create_atomic_cas(self, pointers: Any, *rest: Any) -> Any:
        return self._polled(pointers, super().create_atomic_cas(pointers, *rest))

    def create_masked_load(self, pointers: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = super().create_masked_load(pointers, *args, **kwargs)
        is_volatile = not kwargs and args[-1] is True
        return self._polled(pointers, loaded) if is_volatile else loaded

    def _polled(self, pointers: Any, result: Any) -> Any:
        poll = self.grid_idx, pointers.data.tobytes(), result.data.tobytes()
        self._last_poll, self._spins = poll, self._spins + 1 if poll == self._last_poll else 0
        if self._spins > MAX_SPINS:
            raise NotImplementedError("a program waits for another, and here they run one after the other")
        return result

    def _add_one_by_one(self, operation: Any, pointers: Any, values: Any, mask: Any) -> Any:
        if operation != ir.ATOMIC_OP.FADD:
            raise NotImplementedError(f"{operation} on {values.dtype}")
        before = numpy.zeros(values.data.shape, values.data.dtype)
        addends = _widened(values).data
        for index in map(tuple, numpy.argwhere(mask.data)):
            cell = numpy.ctypeslib.as_array((ctypes.c_uint16 * 1).from_address(int(pointers.data[index])))
            before[index] = cell[0]
            cell[:] = _rounded(
                _widened(TensorHandle(cell, tl.bfloat16)).data + addends[index], tl.bfloat16
            ).data
        return TensorHandle(before, tl.bfloat16)
