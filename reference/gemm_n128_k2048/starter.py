#!POPCORN leaderboard gemm_n128_k2048
"""A place to start: a tiled Triton product with one tile shape for every M.

Next steps: a small M gives this only two programs, which read all of B between them. Spread that work.
"""

import torch
import triton
import triton.language as tl
from task import input_t, output_t

BLOCK_M = 64
BLOCK_N = 64
BLOCK_K = 128


@triton.jit
def gemm_kernel(
    a_ptr,
    b_ptr,
    out_ptr,
    m,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + row * K + k[None, :], row < m, other=0.0)
        b = tl.load(b_ptr + column * K + k[:, None])
        total = tl.dot(a, b, total)
    tl.store(out_ptr + row * N + column, total.to(tl.float16), row < m)


def custom_kernel(data: input_t) -> output_t:
    a, b = data
    (m, k), n = a.shape, len(b)
    out = torch.empty(m, n, dtype=a.dtype, device=a.device)
    gemm_kernel[(triton.cdiv(m, BLOCK_M), n // BLOCK_N)](a, b, out, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K)
    return out
