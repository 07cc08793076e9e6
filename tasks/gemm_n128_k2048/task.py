"""Types of the fp16 matrix product with N = 128 and K = 2048."""

from typing import TypeAlias, TypedDict

import torch

# A fp16 [M, 2048], B fp16 [128, 2048]
input_t: TypeAlias = tuple[torch.Tensor, torch.Tensor]
# fp16 [M, 128]
output_t: TypeAlias = torch.Tensor


class TestSpec(TypedDict):
    M: int
    seed: int
