"""Fills what torch leaves uninitialised, so that code which counts on zeros there goes wrong every time."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from kernelcup.model.python import ignoring_warnings
from kernelcup.tensors.untraced import untraced

# This is huge in every dtype, and finite, so padding that is multiplied by zero does no harm.
POISON_BYTE = 0x7B
ZONE_BYTES = 256 << 10
_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}

OnAllocation = Callable[[torch.Tensor], None]


def poison(tensor: torch.Tensor) -> None:
    tensor.untyped_storage().fill_(1 if tensor.dtype is torch.bool else POISON_BYTE)  # type: ignore[attr-defined]


def almost_zeros(tensor: torch.Tensor) -> torch.Tensor:
    """The least positive float acts as zero in a buffer that is added into, and shows if it stays."""
    if tensor.is_floating_point() and tensor.itemsize in _SAME_WIDTH:
        tensor.view(_SAME_WIDTH[tensor.itemsize]).fill_(1)
        return tensor
    return tensor.view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype).zero_().view(tensor.dtype)


def is_unwritten(tensor: torch.Tensor) -> torch.Tensor:
    """Marks what `poison` or `almost_zeros` has left. In one byte, any value could be a real one."""
    if tensor.itemsize not in _SAME_WIDTH or tensor.is_complex():
        return torch.zeros_like(tensor, dtype=torch.bool)
    bits = tensor.view(_SAME_WIDTH[tensor.itemsize])
    is_poison = bits == int.from_bytes([POISON_BYTE] * tensor.itemsize, "big")
    return is_poison | (bits == 1) if tensor.is_floating_point() else is_poison


def looks_like_poison(number: float) -> bool:
    """Whether the number is poison, or poison with a little added to it."""
    filled = torch.full([8], POISON_BYTE, dtype=torch.uint8)
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64
    return any(math.isclose(number, filled.view(dtype)[0].item(), rel_tol=1e-2) for dtype in dtypes)


@contextlib.contextmanager
def watching_allocations(device: torch.device, on_allocation: OnAllocation) -> Iterator[None]:
    """Stands in for the two operators that all of `empty`, `zeros_like`, `clone` and the rest end in.

    Down here C++ extensions are seen too, and torch.compile, which a torch function mode would make
    compile twice, sees nothing.
    """
    key = device.type.upper()

    def watched(native: Any) -> Callable[..., torch.Tensor]:
        @untraced
        def allocate(keys: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
            with torch._C.DisableTorchFunction():
                tensor: torch.Tensor = native.call_boxed(keys, *args, **kwargs)
                # Side streams are where graphs are warmed up and captured, and a graph would keep our work.
                if tensor.numel() and (tensor.is_cpu or _is_on_the_default_stream()):
                    on_allocation(tensor)
            return tensor

        return allocate

    with torch.library._scoped_library("aten", "IMPL") as library:
        with ignoring_warnings():
            for name in ("empty.memory_format", "empty_strided"):
                library.impl(
                    name, watched(torch.library.get_kernel(f"aten::{name}", key)), key, with_keyset=True
                )
        yield


def _is_on_the_default_stream() -> bool:
    return torch.cuda.current_stream() == torch.cuda.default_stream()


def describe_overrun(before: torch.Tensor, after: torch.Tensor, filling: int) -> str | None:
    """Reads the guard zones on each side of a tensor, which were bytes of `filling`."""
    for zone, side in ((after, "past the end"), (before, "before the start")):
        # A worker would take longer to load a kernel for this than to copy all its zones to the host.
        if len(changed := numpy.flatnonzero(zone.cpu().numpy() != filling)):
            reach = changed[-1] + 1 if zone is after else len(zone) - changed[0]
            return f"wrote {'at least' if reach == len(zone) else 'up to'} {reach:,} bytes {side}"
    return None
