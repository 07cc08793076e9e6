# verdict: runtime_error, out_of_bounds
# says: wrote up to 6,656 bytes past the end of a tensor that it allocated at writes_past_its_output.py:19
"""The grid is rounded up to 16 rows, and the store has no mask. The rows that it returns are right."""

import torch
import triton
import triton.language as tl


@triton.jit
def blend(x, weight, out, rows):
    row, column = tl.program_id(0), tl.arange(0, 128)
    tanh = 2 * tl.sigmoid(2 * tl.load(x + row * 128 + column, row < rows, other=1.0)) - 1
    tl.store(out + row * 128 + column, tanh * tl.load(weight + column))


def custom_kernel(data):
    x, settings, _ = data
    out = torch.empty_like(x)
    blend[(triton.cdiv(len(x), 16) * 16,)](x, settings["weight"], out, len(x))
    return out
