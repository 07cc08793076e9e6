"""RMSNorm over rows of 2048 bf16 values, computed in fp32 and rounded once."""

import torch
from task import input_t, output_t
from utils import make_match_reference

HIDDEN = 2048
EPSILON = 1e-6


def generate_input(batch_size: int, seed: int, device: torch.device | str = "cuda") -> input_t:
    generator = torch.Generator(device).manual_seed(seed)
    hidden_states = torch.randn(batch_size, HIDDEN, dtype=torch.bfloat16, device=device, generator=generator)
    weight = torch.randn(HIDDEN, dtype=torch.bfloat16, device=device, generator=generator)
    return hidden_states, weight


def ref_kernel(data: input_t) -> output_t:
    hidden_states, weight = data
    x = hidden_states.float()
    inverse_rms = torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + EPSILON)
    return (x * inverse_rms * weight.float()).to(torch.bfloat16)


def allocate_outputs(data: input_t) -> list[output_t]:
    """For FlashInfer solutions that take their output as an argument."""
    return [torch.empty_like(data[0])]


def work(batch_size: int) -> tuple[int, int]:
    """The FLOPs (a square, a sum and two products an element), and the bytes of each tensor moved once."""
    return 4 * batch_size * HIDDEN, 2 * (2 * batch_size + 1) * HIDDEN


check_implementation = make_match_reference(ref_kernel, rtol=1e-2, atol=1e-2, same_dtype=True)
