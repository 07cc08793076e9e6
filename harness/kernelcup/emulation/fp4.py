"""Stands in for Blackwell's block-scaled FP4 product, so that entries that use it can be checked anywhere."""

from collections.abc import Callable
from typing import Any

import torch

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FIRST_NATIVE_CAPABILITY = (10, 0)


def emulate_scaled_mm(notify: Callable[[], None]) -> None:
    """Replaces `torch._scaled_mm` for FP4 operands only, and calls `notify` whenever it steps in."""
    native = torch._scaled_mm

    def scaled_mm(input: torch.Tensor, mat2: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if input.dtype != torch.float4_e2m1fn_x2:
            return native(input, mat2, *args, **kwargs)
        notify()
        return _product(input, mat2, *args, **kwargs)

    torch._scaled_mm = scaled_mm


def _product(
    left: torch.Tensor,
    right: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    use_fast_accum: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    # In float64, so that no TF32 setting of the entry's can change the result.
    product = _decode(left, scale_a) @ _decode(right.t(), scale_b).t()
    result = (product if bias is None else product + bias).to(out_dtype)
    return result if out is None else out.copy_(result)


def _decode(packed: torch.Tensor, blocked_scales: torch.Tensor) -> torch.Tensor:
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float64, device=packed.device)
    codes = packed.view(torch.uint8).int()
    values = torch.cat([magnitudes, -magnitudes])[torch.stack([codes & 15, codes >> 4], dim=-1)].flatten(1)
    rows, depth = values.shape
    group = 16 if blocked_scales.dtype == torch.float8_e4m3fn else 32
    # Scales come in tiles of 128 rows by 4 groups, each stored as [row % 32, row // 32, group].
    tiles = blocked_scales.float().reshape(-(-rows // 128), -1, 32, 4, 4)
    scales = tiles.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)[:rows, : depth // group]
    return values * scales.repeat_interleave(group, dim=1)
