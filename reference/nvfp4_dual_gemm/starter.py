#!POPCORN leaderboard nvfp4_dual_gemm
"""A place to start: a tiled Triton product that decodes FP4 to fp16 one value at a time.

Next steps: decoding costs more than the products here. Decode several values with each instruction, and
decode each of them less often.
"""

import torch
import triton
import triton.language as tl
from task import input_t, output_t

BLOCK = 64
BLOCK_K = 128


@triton.jit
def decode_e2m1(code):
    # Moved into the sign, exponent and mantissa of an fp16, a code reads as its value times 2**-14.
    bits = (code.to(tl.uint16) & 8) << 12 | (code.to(tl.uint16) & 7) << 9
    return bits.to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def load_tile(values_ptr, scales_ptr, row, start, k, BLOCK_K: tl.constexpr):
    """The even and the odd columns of a decoded tile, apart: a sum over k may take them in any order."""
    byte = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
    packed = tl.load(values_ptr + row[:, None] * (k // 2) + byte)
    scale = tl.load(scales_ptr + row[:, None] * (k // 16) + byte // 8).to(tl.float16)
    return decode_e2m1(packed & 15) * scale, decode_e2m1(packed >> 4) * scale


@triton.jit
def dual_gemm_kernel(
    a_ptr,
    b1_ptr,
    b2_ptr,
    sfa_ptr,
    sfb1_ptr,
    sfb2_ptr,
    c_ptr,
    m,
    n,
    k,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # Everything is stored batch first, so a batch is a run of rows.
    batch = tl.program_id(2)
    a_row = batch * m + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    b_row = batch * n + column

    gate = tl.zeros((BLOCK, BLOCK), tl.float32)
    value = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, BLOCK_K):
        a_even, a_odd = load_tile(a_ptr, sfa_ptr, a_row, start, k, BLOCK_K)
        b_even, b_odd = load_tile(b1_ptr, sfb1_ptr, b_row, start, k, BLOCK_K)
        gate = tl.dot(a_odd, b_odd.T, tl.dot(a_even, b_even.T, gate))
        b_even, b_odd = load_tile(b2_ptr, sfb2_ptr, b_row, start, k, BLOCK_K)
        value = tl.dot(a_odd, b_odd.T, tl.dot(a_even, b_even.T, value))

    result = gate * tl.sigmoid(gate) * value
    tl.store(c_ptr + a_row[:, None] * n + column[None, :], result.to(tl.float16))


def custom_kernel(data: input_t) -> output_t:
    a, b1, b2, sfa, sfb1, sfb2, *_, c = data
    m, n, batches = c.shape
    packed = [operand.view(torch.uint8) for operand in (a, b1, b2)]
    grid = (m // BLOCK, n // BLOCK, batches)
    dual_gemm_kernel[grid](*packed, sfa, sfb1, sfb2, c, m, n, 2 * a.shape[1], BLOCK, BLOCK_K)
    return c
