# needs: gpu
"""A side stream that the main one waits for."""

import torch

side = torch.cuda.Stream()


def custom_kernel(data):
    x, settings, out = data
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.tanh(x, out=out)
    torch.cuda.current_stream().wait_stream(side)
    return out.mul_(settings["weight"])
