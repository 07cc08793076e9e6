#!POPCORN leaderboard rmsnorm_h2048
"""A place to start in CuTe DSL: one warp normalises one row.

Next steps: load eight values at a time with a tiled copy, and keep the row in registers between the passes.
"""

import functools

import cutlass
import cutlass.cute as cute
import torch
from cutlass.cute.runtime import make_ptr
from task import input_t, output_t

HIDDEN = 2048
WARP = 32


@cute.kernel
def rmsnorm(x: cute.Tensor, weight: cute.Tensor, out: cute.Tensor):
    lane, row = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    total = cutlass.Float32(0.0)
    for column in range(lane, HIDDEN, WARP):
        value = x[row, column].to(cutlass.Float32)
        total += value * value
    for distance in (16, 8, 4, 2, 1):
        total += cute.arch.shuffle_sync_bfly(total, distance)
    inverse_rms = cute.math.rsqrt(total / HIDDEN + 1e-6)
    for column in range(lane, HIDDEN, WARP):
        value = x[row, column].to(cutlass.Float32) * inverse_rms * weight[column].to(cutlass.Float32)
        out[row, column] = value.to(cutlass.BFloat16)


@cute.jit
def launch(x: cute.Pointer, weight: cute.Pointer, out: cute.Pointer, rows: cutlass.Int32):
    matrix, vector = cute.make_layout((rows, HIDDEN), stride=(HIDDEN, 1)), cute.make_layout(HIDDEN)
    tensors = cute.make_tensor(x, matrix), cute.make_tensor(weight, vector), cute.make_tensor(out, matrix)
    rmsnorm(*tensors).launch(grid=(rows, 1, 1), block=(WARP, 1, 1))


def pointer(address: int) -> cute.Pointer:
    return make_ptr(cutlass.BFloat16, address, assumed_align=16)


@functools.cache
def compiled():
    return cute.compile(launch, pointer(0), pointer(0), pointer(0), cutlass.Int32(0))


def custom_kernel(data: input_t) -> output_t:
    hidden_states, weight = data
    out = torch.empty_like(hidden_states)
    compiled()(*(pointer(tensor.data_ptr()) for tensor in (hidden_states, weight, out)), len(out))
    return out
