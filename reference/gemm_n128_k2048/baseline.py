#!POPCORN leaderboard gemm_n128_k2048
"""PyTorch's matrix product, which is cuBLAS on a GPU."""

from task import input_t, output_t


def custom_kernel(data: input_t) -> output_t:
    a, b = data
    return a @ b.T
