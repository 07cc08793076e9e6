#!POPCORN leaderboard rmsnorm_h2048
"""A place to start in TileLang: one block normalises one row, which it holds in registers.

Next steps: give a block several rows of a large batch, and try other numbers of threads.
"""

import functools

import tilelang
import tilelang.language as T
import torch
from task import input_t, output_t

HIDDEN = 2048
THREADS = 256


@functools.cache
def compiled():
    rows = T.dynamic("rows")

    @T.prim_func
    def rmsnorm(
        x: T.Tensor((rows, HIDDEN), "bfloat16"),
        weight: T.Tensor((HIDDEN,), "bfloat16"),
        out: T.Tensor((rows, HIDDEN), "bfloat16"),
    ):
        with T.Kernel(rows, threads=THREADS) as row:
            values = T.alloc_fragment((1, HIDDEN), "float32")
            squares = T.alloc_fragment((1, HIDDEN), "float32")
            total = T.alloc_fragment((1,), "float32")
            for i, j in T.Parallel(1, HIDDEN):
                values[i, j] = x[row, j]
                squares[i, j] = values[i, j] * values[i, j]
            T.reduce_sum(squares, total, dim=1)
            for i, j in T.Parallel(1, HIDDEN):
                out[row, j] = values[i, j] * T.rsqrt(total[i] / HIDDEN + 1e-6) * weight[j]

    return tilelang.compile(rmsnorm, target="cuda")


def custom_kernel(data: input_t) -> output_t:
    hidden_states, weight = data
    out = torch.empty_like(hidden_states)
    compiled()(hidden_states, weight, out)
    return out
