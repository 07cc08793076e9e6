#!POPCORN leaderboard gemm_n128_k2048
"""A small product is over in a few trips to memory, so it is cut up until every SM has a piece.

Nothing is split across programs along K, which would take a second kernel to add the pieces up.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from task import input_t, output_t

N = tl.constexpr(128)
K = tl.constexpr(2048)


@triton.jit
def multiply_and_sum(a_ptr, b_ptr, out_ptr, m, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Without tensor cores, the operands go straight to registers, and a tile can be a single number."""
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :, None]
    k = tl.arange(0, K)[None, None, :]
    a = tl.load(a_ptr + row * K + k, row < m, 0.0).to(tl.float32)
    b = tl.load(b_ptr + column * K + k).to(tl.float32)
    tl.store(out_ptr + row * N + column, tl.sum(a * b, axis=2, keep_dims=True), row < m)


@triton.jit
def split_across_warps(
    a_ptr,
    b_ptr,
    out_ptr,
    m,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Each warp multiplies its own slices of K, as one product in a batch."""
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    k = tl.arange(0, SPLITS)[:, None, None] * DEPTH + tl.arange(0, DEPTH)[None, None, :]
    total = tl.zeros((SPLITS, ROWS, COLUMNS), tl.float32)
    for start in range(0, K, SPLITS * DEPTH):
        a = tl.load(a_ptr + row[None] * K + start + k, row[None] < m, 0.0)
        b = tl.load(b_ptr + column[None] * K + start + k)
        total = tl.dot(a, b.permute(0, 2, 1), total)
    tl.store(out_ptr + row * N + column.T, tl.sum(total, axis=0), row < m)


class Plan(NamedTuple):
    kernel: triton.JITFunction
    tile: tuple[int, ...]
    """Rows and columns, then the kernel's other sizes."""
    warps: int
    stages: int = 1


# By the largest M that each is for.
PLANS = {
    2: Plan(multiply_and_sum, (1, 1), warps=8),
    8: Plan(multiply_and_sum, (2, 2), warps=8),
    20: Plan(multiply_and_sum, (2, 2), warps=4),
    128: Plan(split_across_warps, (16, 8, 4, 128), warps=4, stages=5),
    256: Plan(split_across_warps, (16, 16, 4, 128), warps=4, stages=5),
    512: Plan(split_across_warps, (32, 16, 4, 128), warps=4, stages=5),
}


def custom_kernel(data: input_t) -> output_t:
    a, b = data
    m = len(a)
    plan = next((plan for most_rows, plan in PLANS.items() if m <= most_rows), None)
    if plan is None:
        # Now every SM has work in cuBLAS's tiles too, and nothing is left to gain.
        return a @ b.T
    out = a.new_empty(m, N.value)
    grid = (N.value // plan.tile[1], triton.cdiv(m, plan.tile[0]))
    plan.kernel[grid](a, b, out, m, *plan.tile, num_warps=plan.warps, num_stages=plan.stages)
    return out
