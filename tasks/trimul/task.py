"""Types of the triangle multiplicative update."""

from typing import Literal, TypeAlias, TypedDict

import torch

# x [bs, seqlen, seqlen, dim], mask [bs, seqlen, seqlen], weights by name, {"dim": ..., "hidden_dim": ...}
input_t: TypeAlias = tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor], dict[str, int]]
# Shaped like x, in any floating dtype and with any strides.
output_t: TypeAlias = torch.Tensor


class TestSpec(TypedDict):
    seqlen: int
    bs: int
    dim: int
    hiddendim: int
    seed: int
    nomask: bool
    distribution: Literal["normal", "cauchy"]
