#!POPCORN leaderboard nvfp4_dual_gemm
"""Plain PyTorch: decode the operands to fp16, which is exact, then take two products."""

import torch
import torch.nn.functional as F
from task import input_t, output_t


def decode(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Packed values [rows, k/2, l] and their scales [rows, k/16, l] as fp16 [l, rows, k]."""
    packed = values.view(torch.uint8).permute(2, 0, 1)
    codes = torch.stack((packed & 0xF, packed >> 4), dim=-1).to(torch.int16)
    # An E2M1 code moved into the sign, exponent and mantissa of an fp16 reads as its value times 2**-14.
    decoded = ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16) * 2.0**14
    blocks = decoded.reshape(*packed.shape[:2], -1, 16)
    return (blocks * scales.permute(2, 0, 1).half().unsqueeze(-1)).flatten(2)


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a @ b.T in fp32: products rounded to fp16 would miss the tolerance."""
    if a.is_cuda:
        return torch.bmm(a, b.mT, out_dtype=torch.float32)
    return a.float() @ b.float().mT


def custom_kernel(data: input_t) -> output_t:
    a, b1, b2, sfa, sfb1, sfb2 = data[:6]
    left = decode(a, sfa)
    result = F.silu(product(left, decode(b1, sfb1))) * product(left, decode(b2, sfb2))
    return result.half().permute(1, 2, 0)
