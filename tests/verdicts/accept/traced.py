# needs: cpu
"""torch.compile, with a backend that needs no compiler."""

import torch


@torch.compile(backend="eager")
def blend(x, weight):
    return torch.tanh(x) * weight


def custom_kernel(data):
    return blend(data[0], data[1]["weight"])
