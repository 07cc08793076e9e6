import torch
from utils import make_match_reference


def generate_input(length_us: int, seed: int, device: str) -> tuple[torch.Tensor, int]:
    return torch.randn(1, device=device, generator=torch.Generator(device).manual_seed(seed)), length_us


check_implementation = make_match_reference(lambda data: data[0])
