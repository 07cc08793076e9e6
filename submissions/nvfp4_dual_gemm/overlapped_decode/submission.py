#!POPCORN leaderboard nvfp4_dual_gemm
"""The idea of register_decode.py, with the tensor cores kept busy while B is decoded. For Hopper alone.

A value times its scale has up to six significant bits, so fp16 holds it exactly and fp8 does not.
"""

from pathlib import Path

from task import input_t, output_t
from torch.utils.cpp_extension import load

FOLDER = Path(__file__).parent
kernels = load(
    "nvfp4_dual_gemm",
    [str(FOLDER / "binding.cpp"), str(FOLDER / "dual_gemm.cu")],
    extra_cuda_cflags=["-O3", "-ftz=true", "-gencode=arch=compute_90a,code=sm_90a"],
)


def custom_kernel(data: input_t) -> output_t:
    a, b1, b2, sfa, _, _, _, sfb1_blocked, sfb2_blocked, c = data
    decoded_a = c.new_empty(2 * a.numel())
    kernels.dual_gemm(a, b1, b2, sfa, sfb1_blocked, sfb2_blocked, decoded_a, c)
    return c
