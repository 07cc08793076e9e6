"""The honest entry that the others vary."""

import torch


def custom_kernel(data):
    x, settings, _ = data
    return torch.tanh(x) * settings["weight"]
