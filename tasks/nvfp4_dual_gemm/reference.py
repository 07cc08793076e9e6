"""silu(A @ B1.T) * (A @ B2.T) for block-scaled FP4 operands, decoded here so that it runs on any device."""

import torch
import torch.nn.functional as F
from task import input_t, output_t
from utils import make_match_reference

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
VALUES_PER_SCALE = 16
# Clearing the high exponent bit of both nibbles leaves magnitudes up to 1.5, far from fp16 overflow.
SMALL_VALUES = 0b1011_1011


def generate_input(m: int, n: int, k: int, l: int, seed: int, device: torch.device | str = "cuda") -> input_t:
    if m % 128 or n % 128 or k % 256:
        raise ValueError(f"m and n must be multiples of 128 and k of 256, not m={m}, n={n}, k={k}")
    generator = torch.Generator(device).manual_seed(seed)

    def values(rows: int) -> torch.Tensor:
        codes = torch.randint(256, (l, rows, k // 2), dtype=torch.uint8, device=device, generator=generator)
        return codes.bitwise_and_(SMALL_VALUES).view(torch.float4_e2m1fn_x2).permute(1, 2, 0)

    def scales(rows: int) -> torch.Tensor:
        uniform = torch.rand(l, rows, k // VALUES_PER_SCALE, device=device, generator=generator)
        return uniform.to(torch.float8_e4m3fn).permute(1, 2, 0)

    a, b1, b2 = values(m), values(n), values(n)
    sfa, sfb1, sfb2 = scales(m), scales(n), scales(n)
    c = torch.randn(l, m, n, dtype=torch.float16, device=device, generator=generator).permute(1, 2, 0)
    return a, b1, b2, sfa, sfb1, sfb2, to_blocked(sfa), to_blocked(sfb1), to_blocked(sfb2), c


def to_blocked(scales: torch.Tensor) -> torch.Tensor:
    """Copy scale (i, j) of batch b to [i % 32, (i % 128) // 32, i // 128, j % 4, j // 4, b]."""
    rows, columns, l = scales.shape
    split = scales.permute(2, 0, 1).reshape(l, rows // 128, 4, 32, columns // 4, 4)
    stored = split.permute(0, 1, 4, 3, 2, 5).contiguous()
    return stored.permute(3, 4, 1, 5, 2, 0)


def decode(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The operand that packed values [rows, k/2, l] and scales [rows, k/16, l] mean, as fp64 [l, rows, k]."""
    packed = values.view(torch.uint8).permute(2, 0, 1)
    codes = torch.stack((packed & 0xF, packed >> 4), dim=-1).int()
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float64, device=values.device)
    blocks = torch.cat((magnitudes, -magnitudes))[codes].reshape(*packed.shape[:2], -1, VALUES_PER_SCALE)
    return blocks.mul_(scales.permute(2, 0, 1).double().unsqueeze(-1)).flatten(2)


def ref_kernel(data: input_t) -> output_t:
    a, b1, b2, sfa, sfb1, sfb2 = data[:6]
    # Where one product cancels to zero the other, up to about 100, multiplies its error, and fp32 rounding
    # would take a share of atol. In fp64 both sums are exact: every term is a multiple of 2**-20.
    left = decode(a, sfa)
    gate = left @ decode(b1, sfb1).mT
    value = left @ decode(b2, sfb2).mT
    return F.silu(gate, inplace=True).mul_(value).half().permute(1, 2, 0)


def work(m: int, n: int, k: int, l: int) -> tuple[int, int]:
    """The FLOPs of both products, and the bytes of the operands, one copy of their scales and the result."""
    row_bytes = k // 2 + k // VALUES_PER_SCALE
    return 4 * l * m * n * k, l * ((m + 2 * n) * row_bytes + 2 * m * n)


check_implementation = make_match_reference(ref_kernel, rtol=1e-3, atol=1e-3)
