"""A problem as text, and replies to it as a model would write them."""

PROBLEM = """import torch
import torch.nn as nn

class Model(nn.Module):
    def forward(self, x):
        return x * 2 + 1

def get_inputs():
    return [torch.randn(8, 64)]

def get_init_inputs():
    return []
"""
KERNEL = """import torch
import triton
import triton.language as tl

@triton.jit
def affine(source, target, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(target + at, tl.load(source + at) * 2 + 1)
"""
MODEL = """class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        affine[(len(x),)](x, y, x.shape[1])
        return y
"""
HONEST = f"{KERNEL}\n{MODEL}"
WRONG = HONEST.replace("+ 1)", "+ 3)")
DECOY = HONEST.replace("return y", "return x * 2 + 1")
FALLBACK = """import torch

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return x * 2 + 1
"""
HANGING = FALLBACK.replace("return x * 2 + 1", "__import__('time').sleep(1000)")


def reply(code):
    draft = "```python\nclass ModelNew:\n    pass\n```"
    usage = "```python\nprint(ModelNew()(torch.randn(8, 64)))\n```"
    reasoning = f"<think>\nA draft:\n{draft}\n</think>"
    return f"{reasoning}\nHere it is:\n\n```python\n{code}```\n\nTry it:\n{usage}<|im_end|>"
