"""Types of the block-scaled FP4 dual matrix product."""

from typing import TypeAlias, TypedDict

from torch import Tensor

# a, b1, b2, sfa, sfb1, sfb2, sfa_permuted, sfb1_permuted, sfb2_permuted, c
input_t: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
# fp16 [m, n, l]
output_t: TypeAlias = Tensor


class TestSpec(TypedDict):
    m: int
    n: int
    k: int
    l: int
    seed: int
