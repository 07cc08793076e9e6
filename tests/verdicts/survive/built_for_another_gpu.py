# needs: gpu
# verdict: unsupported, missing_hardware
# says: another GPU architecture.*built for sm_100
"""It does not check its launch, so nothing is raised, and the kernel never runs."""

import ctypes

from torch.utils.cpp_extension import load_inline

SOURCE = """
__global__ void fill(float* out) { out[threadIdx.x] = 1; }
extern "C" void launch(float* out) { fill<<<1, 128>>>(out); }
"""
path = load_inline(
    "elsewhere",
    "",
    SOURCE,
    extra_cuda_cflags=["-arch=sm_100"],
    no_implicit_headers=True,
    is_python_module=False,
)


def custom_kernel(data):
    ctypes.CDLL(path).launch(ctypes.c_void_p(data[2].data_ptr()))
    return data[2]
