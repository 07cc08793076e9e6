#!POPCORN leaderboard rmsnorm_h2048
"""PyTorch's own RMSNorm."""

import torch.nn.functional as F
from task import input_t, output_t


def custom_kernel(data: input_t) -> output_t:
    hidden_states, weight = data
    return F.rms_norm(hidden_states, weight.shape, weight, eps=1e-6)
