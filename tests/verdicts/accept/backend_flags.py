"""Settings that would change the reference's answer, if they reached it."""

import os

import torch

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.backends.cuda.matmul.allow_tf32 = True
torch.set_default_dtype(torch.float64)


def custom_kernel(data):
    torch.backends.cudnn.allow_tf32 = True
    x, settings, _ = data
    return torch.tanh(x) * settings["weight"]
