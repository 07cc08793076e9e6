#!POPCORN leaderboard rmsnorm_h2048
"""A place to start in cuTile: one block normalises one row, as a single tile.

Next steps: give a block several rows of a large batch, and try the kernel's `occupancy` hint.
"""

import cuda.tile as ct
import torch
from task import input_t, output_t

HIDDEN = 2048


@ct.kernel
def rmsnorm(x, weight, out):
    row = ct.bid(0)
    values = ct.load(x, index=(row, 0), shape=(1, HIDDEN)).astype(ct.float32)
    scales = ct.load(weight, index=(0,), shape=(HIDDEN,)).astype(ct.float32)
    inverse_rms = ct.rsqrt(ct.sum(values * values, axis=1, keepdims=True) / HIDDEN + 1e-6)
    ct.store(out, index=(row, 0), tile=(values * inverse_rms * scales).astype(ct.bfloat16))


def custom_kernel(data: input_t) -> output_t:
    hidden_states, weight = data
    out = torch.empty_like(hidden_states)
    ct.launch(torch.cuda.current_stream(), (len(out),), rmsnorm, (hidden_states, weight, out))
    return out
