"""Gives the interpreter a libdevice, in which torch computes each function in fp64."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy
import torch
import triton.language as tl
from triton.language.extra import libdevice as portable
from triton.language.extra.cuda import libdevice as nvidia
from triton.runtime import interpreter

NAMED_AS_IN_TORCH = """abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp
exp2 expm1 floor fmod hypot isinf isnan ldexp lgamma log log10 log1p log2 pow rsqrt signbit sin sinh sqrt tan
tanh trunc"""
FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in NAMED_AS_IN_TORCH.split()},
    **dict.fromkeys(("rint", "llrint", "nearbyint", "float2int"), torch.round),
    **dict.fromkeys(("round", "llround"), lambda x: (x.abs() + 0.5).floor().copysign(x)),
    **dict.fromkeys(("div", "divide"), torch.div),
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "rcp": torch.reciprocal,
    "fma": lambda x, y, z: x * y + z,
    "powi": torch.pow,
    "exp10": lambda x: 10**x,
    "cbrt": lambda x: (x.abs() ** (1 / 3)).copysign(x),
    "sinpi": lambda x: (x * torch.pi).sin(),
    "cospi": lambda x: (x * torch.pi).cos(),
    "saturate": lambda x: x.clamp(0, 1),
    "finite": torch.isfinite,
    "isfinite": torch.isfinite,
    "erfcx": torch.special.erfcx,
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
}
# This matches __nv_fast_expf, __nv_fdiv_rn and __nv_isnand, but no directed rounding, which we cannot do.
_SYMBOL = re.compile(rf"__nv_(?:fast_)?[fd]??({'|'.join(FUNCTIONS)})[fd]?(?:_rn)?")


def install() -> None:
    interpreter.interpreter_builder.create_extern_elementwise = _call
    for name, function in list(vars(nvidia).items()):
        if tl.core.is_builtin(function):
            setattr(nvidia, name, _for_either(function))
            if hasattr(portable, name):
                setattr(portable, name, getattr(nvidia, name))


def _for_either(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function work in the interpreter too. The compiler passes its own semantics, and they win."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{"_semantic": interpreter.interpreter_semantic} | kwargs)

    return call


def _call(library: str, path: str, symbol: str, operands: list[Any], returned: Any, is_pure: bool) -> Any:
    if not (known := _SYMBOL.fullmatch(symbol)):
        raise NotImplementedError(f"it lacks {symbol}")
    result = FUNCTIONS[known[1]](*(torch.from_numpy(o.data.astype(numpy.float64)) for o in operands))
    dtype = returned.scalar
    return interpreter.TensorHandle(result.numpy().astype(interpreter._get_np_dtype(dtype)), dtype)
