"""Runs a reference in fp64, to show how far its own rounding takes it from the true answer."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from kernelcup.tensors.inputs import flatten_inputs, restore_inputs

# A cast to fp8 or below is part of a problem's meaning, and stays.
NARROW = (torch.float16, torch.bfloat16, torch.float32)


def exact_answer(reference: Callable[[Any], Any], data: Any, expected: Any) -> Any:
    """In the dtypes of `expected`. Raises whatever a reference that cannot run in fp64 raises."""
    pickled, tensors = flatten_inputs(data)
    wide_data = restore_inputs(pickled, [_widened(tensor.detach()) for tensor in tensors])
    with _InFp64():
        answer = reference(wide_data)
    return tree_map(_rounded, answer, expected)


def _rounded(exact: Any, expected: Any) -> Any:
    if not isinstance(expected, torch.Tensor):
        return exact
    if expected.dtype in NARROW:
        error, size = ((part.nan_to_num(0.0, 0.0, 0.0).norm(p=1)) for part in (exact - expected, exact))
        if not error <= size / 2:
            raise NotImplementedError("no rounding explains this: a kernel took fp64 for another dtype")
    return exact.to(expected.dtype)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.dtype in NARROW else tensor


class _InFp64(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """To be skipped by it, the mode would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.view.dtype and args[0].dtype is torch.float64:
            raise NotImplementedError("the reference works on the bits of its floats")
        # A widened copy would not share the memory that a view or an in-place operator must.
        is_pure = not func.is_view and not func._schema.is_mutable
        if is_pure:
            args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
        if kwargs.get("dtype") in NARROW:
            kwargs["dtype"] = torch.float64
        result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, _widened, result) if is_pure else result
