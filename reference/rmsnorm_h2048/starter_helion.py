#!POPCORN leaderboard rmsnorm_h2048
"""A place to start in Helion: one block normalises one row.

Without a `config`, Helion tunes for minutes at the first call. Tune at home, and paste the result.
"""

import helion
import helion.language as hl
import torch
from task import input_t, output_t


@helion.kernel(config=helion.Config(block_sizes=[1], num_warps=4))
def rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        values = x[rows, :].float()
        inverse_rms = torch.rsqrt((values * values).mean(dim=-1, keepdim=True) + 1e-6)
        out[rows, :] = (values * inverse_rms * weight[:].float()).to(out.dtype)
    return out


def custom_kernel(data: input_t) -> output_t:
    return rmsnorm(*data)
