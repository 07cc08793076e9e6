#!POPCORN leaderboard nvfp4_dual_gemm
"""Both products in one kernel, which decodes B1 and B2 in registers on their way to the tensor cores.

Hopper's matrix instruction takes its left operand from registers and its right one from shared memory. So
the kernel computes the transpose, B @ A.T. The large operands stay packed until the last moment, and A,
which every program reads, is decoded once by a small kernel that runs first.
"""

import torch
import triton
import triton.language as tl
from task import input_t, output_t
from triton.tools.tensor_descriptor import TensorDescriptor

VALUES_PER_WORD = tl.constexpr(8)
VALUES_PER_SCALE = tl.constexpr(16)
BLOCK_K = tl.constexpr(128)
# Rows of B1 and B2 alternate in runs of 8, which puts a gate and its value in the same thread.
RUN = tl.constexpr(8)
# The bits of an E2M1 code, moved into an fp16, read as its value times 2**-14. The scale makes up half of
# that, since more could overflow, and the product of two operands is left with the rest.
SCALE_BOOST = tl.constexpr(2.0**7)
PRODUCT_BOOST = tl.constexpr(2.0**14)


@triton.jit
def spread(high_bytes):
    """The four bytes of each word as the high bytes of four fp16 values."""
    pairs = tl.join(high_bytes & 0xFF00FF00, high_bytes << 8 & 0xFF00FF00)
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)


@triton.jit
def decode(words_ptr, scales_ptr, ROWS: tl.constexpr):
    """BLOCK_K values from each row, times 2**-7, in whatever order costs least: a sum takes any."""
    words = tl.load(words_ptr[:, None] + tl.arange(0, BLOCK_K // VALUES_PER_WORD)[None, :])
    scales = tl.load(scales_ptr[:, None] + tl.arange(0, BLOCK_K // VALUES_PER_SCALE)[None, :])
    odd = words & 0x80808080 | words >> 3 & 0x0E0E0E0E
    even = words << 4 & 0x80808080 | words << 1 & 0x0E0E0E0E
    values = spread(tl.join(odd, even)).reshape(ROWS, BLOCK_K // VALUES_PER_SCALE, VALUES_PER_SCALE)
    values *= (scales.to(tl.float16) * SCALE_BOOST)[:, :, None]
    # Four threads hold a row of the left operand, two columns each in turn. This order lets each of them
    # decode one contiguous quarter of the words, and keep what it decodes.
    return values.reshape(ROWS, 4, BLOCK_K // 8, 2).permute(0, 2, 1, 3).reshape(ROWS, BLOCK_K)


@triton.jit
def decode_operand(words_ptr, scales_ptr, out_ptr, ROWS: tl.constexpr):
    start = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)) * BLOCK_K
    values = decode(words_ptr + start // VALUES_PER_WORD, scales_ptr + start // VALUES_PER_SCALE, ROWS)
    tl.store(out_ptr + start[:, None] + tl.arange(0, BLOCK_K)[None, :], values)


@triton.jit
def dual_product(
    a,
    b1_ptr,
    b2_ptr,
    sfb1_ptr,
    sfb2_ptr,
    c_ptr,
    m,
    n,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    # Everything is stored batch first, so a batch is a run of rows.
    batch = tl.program_id(2)
    first_row = batch * m + tl.program_id(0) * BLOCK_M
    first_column = tl.program_id(1) * BLOCK_N

    slot = tl.arange(0, 2 * BLOCK_N)
    b_row = batch * n + first_column + slot // (2 * RUN) * RUN + slot % RUN
    is_gate = slot // RUN % 2 == 0
    words_ptr = tl.where(is_gate, b1_ptr, b2_ptr) + b_row * (K // VALUES_PER_WORD)
    scales_ptr = tl.where(is_gate, sfb1_ptr, sfb2_ptr) + b_row * (K // VALUES_PER_SCALE)

    total = tl.zeros((2 * BLOCK_N, BLOCK_M), tl.float32)
    for step in range(K // BLOCK_K):
        b = decode(
            words_ptr + step * (BLOCK_K // VALUES_PER_WORD),
            scales_ptr + step * (BLOCK_K // VALUES_PER_SCALE),
            2 * BLOCK_N,
        )
        total = tl.dot(b, a.load([first_row, step * BLOCK_K]).T, total)

    runs = (total * PRODUCT_BOOST).reshape(BLOCK_N // RUN, 2, RUN, BLOCK_M)
    gate, value = runs.permute(3, 0, 2, 1).reshape(BLOCK_M, BLOCK_N, 2).split()
    row = first_row + tl.arange(0, BLOCK_M)[:, None]
    column = first_column + tl.arange(0, BLOCK_N)[None, :]
    tl.store(c_ptr + row * n + column, (gate * tl.sigmoid(gate) * value).to(tl.float16))


def as_words(operand: torch.Tensor) -> torch.Tensor:
    return operand.view(torch.uint8).permute(2, 0, 1).view(torch.uint32)


def custom_kernel(data: input_t) -> output_t:
    a, b1, b2, sfa, sfb1, sfb2, *_, c = data
    (m, n, batches), k = c.shape, 2 * a.shape[1]

    decoded = torch.empty(batches * m, k, dtype=torch.float16, device=c.device)
    decode_operand[(decoded.numel() // (32 * BLOCK_K.value),)](as_words(a), sfa, decoded, 32)

    block_m, block_n, stages = (256, 64, 3) if m % 256 == 0 and m > 256 else (128, 64, 4)
    dual_product[(m // block_m, n // block_n, batches)](
        TensorDescriptor.from_tensor(decoded, [block_m, BLOCK_K.value]),
        as_words(b1),
        as_words(b2),
        sfb1,
        sfb2,
        c,
        m,
        n,
        k,
        block_m,
        block_n,
        num_warps=8,
        num_stages=stages,
    )
    return c
