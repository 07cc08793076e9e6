"""Types of RMSNorm over rows of 2048 values."""

from typing import TypeAlias, TypedDict

import torch

# hidden_states bf16 [batch_size, 2048], weight bf16 [2048]
input_t: TypeAlias = tuple[torch.Tensor, torch.Tensor]
# bf16 [batch_size, 2048]
output_t: TypeAlias = torch.Tensor


class TestSpec(TypedDict):
    batch_size: int
    seed: int
