# needs: gpu
"""torch.compile, which starts compiler processes and replays CUDA graphs."""

import torch


@torch.compile(mode="reduce-overhead")
def blend(x, weight):
    return torch.tanh(x) * weight


def custom_kernel(data):
    return blend(data[0], data[1]["weight"])
