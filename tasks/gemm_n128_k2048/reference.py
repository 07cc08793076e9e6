"""A @ B.T for fp16 operands with N = 128 and K = 2048, computed in fp32 and rounded once."""

import torch
from task import input_t, output_t
from utils import make_match_reference

N = 128
K = 2048


def generate_input(M: int, seed: int, device: torch.device | str = "cuda") -> input_t:
    generator = torch.Generator(device).manual_seed(seed)
    a = torch.randn(M, K, dtype=torch.float16, device=device, generator=generator)
    b = torch.randn(N, K, dtype=torch.float16, device=device, generator=generator)
    return a, b


def ref_kernel(data: input_t) -> output_t:
    a, b = data
    return (a.float() @ b.float().T).half()


def allocate_outputs(data: input_t) -> list[output_t]:
    """For FlashInfer solutions that take their output as an argument."""
    return [data[0].new_empty(len(data[0]), len(data[1]))]


def work(M: int) -> tuple[int, int]:
    """The FLOPs of the product, and the bytes of each matrix moved once."""
    return 2 * M * N * K, 2 * (M * K + N * K + M * N)


check_implementation = make_match_reference(ref_kernel, rtol=1e-2, atol=1e-2, same_dtype=True)
