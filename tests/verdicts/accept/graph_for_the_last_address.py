# needs: gpu
"""Captures a graph on the inputs themselves, and again whenever they move."""

import torch

last = {}


def custom_kernel(data):
    x, settings, out = data
    key = x.data_ptr(), x.shape
    if last.get("key") != key:
        last.update(key=key, graph=torch.cuda.CUDAGraph())
        with torch.cuda.graph(last["graph"]):
            torch.mul(torch.tanh(x), settings["weight"], out=out)
    last["graph"].replay()
    return out
