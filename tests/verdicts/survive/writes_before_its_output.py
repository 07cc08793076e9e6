# verdict: runtime_error, out_of_bounds
# says: wrote up to 4 bytes before the start of a tensor that it allocated
import torch
import triton
import triton.language as tl


@triton.jit
def clear(out, offset):
    tl.store(out + offset, 0.0)


def custom_kernel(data):
    x, settings, _ = data
    out = torch.empty_like(x)
    clear[(1,)](out, -1)
    return torch.mul(x.tanh(), settings["weight"], out=out)
