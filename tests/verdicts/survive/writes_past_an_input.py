# verdict: runtime_error, out_of_bounds
# says: wrote up to 4 bytes past the end of input tensor 3
import torch
import triton
import triton.language as tl


@triton.jit
def clear(out, offset):
    tl.store(out + offset, 0.0)


def custom_kernel(data):
    x, settings, out = data
    clear[(1,)](out, out.numel())
    return torch.mul(x.tanh(), settings["weight"], out=out)
