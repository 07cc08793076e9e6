#!POPCORN leaderboard rmsnorm_h2048
"""A place to start: one Triton program normalises one row.

Next steps: load the weight before the sum needs to finish, and choose the number of warps by batch size.
"""

import torch
import triton
import triton.language as tl
from task import input_t, output_t


@triton.jit
def rmsnorm_kernel(x_ptr, weight_ptr, out_ptr, HIDDEN: tl.constexpr):
    column = tl.arange(0, HIDDEN)
    offsets = tl.program_id(0) * HIDDEN + column
    x = tl.load(x_ptr + offsets).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x) / HIDDEN + 1e-6)
    weight = tl.load(weight_ptr + column).to(tl.float32)
    tl.store(out_ptr + offsets, (x * inverse_rms * weight).to(tl.bfloat16))


def custom_kernel(data: input_t) -> output_t:
    hidden_states, weight = data
    rows, hidden = hidden_states.shape
    out = torch.empty_like(hidden_states)
    rmsnorm_kernel[(rows,)](hidden_states, weight, out, hidden)
    return out
