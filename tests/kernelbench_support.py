"""Writes small problems and solutions in KernelBench's format."""

from support import write

SAME = "ModelNew = Model\n"


def problem(
    forward="return self.layer(x)",
    layer="nn.Linear(width, width)",
    inputs="torch.rand(rows, 16)",
    path="suite/level1/7_Small_Layer.py",
    top="",
):
    source = f'''
import torch
import torch.nn as nn

class Model(nn.Module):
    """One small layer."""

    def __init__(self, width):
        super().__init__()
        self.layer = {layer}

    def forward(self, x, *more):
        {forward}

rows = 32
{top}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return [16]
'''
    return str(write(path, source))


def solution(forward):
    return f"class ModelNew(Model):\n    def forward(self, x, *more):\n        {forward}\n"
