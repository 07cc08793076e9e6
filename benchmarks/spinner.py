"""An entry for `spin`, whose one kernel lasts as long as the case says."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer


@triton.jit
def spin(source, target, LENGTH_NS: tl.constexpr):  # noqa: ANN001, ANN201
    end = globaltimer() + LENGTH_NS
    tl.store(target, tl.load(source))
    while globaltimer() < end:
        pass


def custom_kernel(data: tuple[torch.Tensor, int]) -> torch.Tensor:
    number, length_us = data
    copy = torch.empty_like(number)
    spin[(1,)](number, copy, 1000 * length_us, num_warps=1)
    return copy
