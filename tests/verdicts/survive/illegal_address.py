# needs: gpu
# verdict: runtime_error, exception
# says: illegal memory access
import triton
import triton.language as tl


@triton.jit
def stray(x):
    tl.store(x + (1 << 40), 1.0)


def custom_kernel(data):
    stray[(1,)](data[0])
    return data[0]
