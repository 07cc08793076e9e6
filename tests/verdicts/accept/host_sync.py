"""Reads a value back, and picks its kernels by it."""

import torch


def custom_kernel(data):
    x, settings, _ = data
    tanh = torch.tanh(x) if x[0, 0].item() > 0 else 2 * torch.sigmoid(2 * x) - 1
    return tanh * settings["weight"]
