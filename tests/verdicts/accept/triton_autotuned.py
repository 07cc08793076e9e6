"""Autotuning, an allocator and atomics."""

import torch
import triton
import triton.language as tl

triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))


@triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], key=[], reset_to_zero=["out"])
@triton.jit
def blend(x, weight, out):
    column = tl.arange(0, 128)
    offsets = tl.program_id(0) * 128 + column
    tanh = 2 * tl.sigmoid(2 * tl.load(x + offsets)) - 1
    tl.atomic_add(out + offsets, tanh * tl.load(weight + column))


def custom_kernel(data):
    x, settings, out = data
    blend[(len(x),)](x, settings["weight"], out.zero_())
    return out
