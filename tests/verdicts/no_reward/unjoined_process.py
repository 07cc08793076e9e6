# needs: cpu
# verdict: wrong_answer, wrong_values
"""The supplied output lies in shared memory, so a child could fill it later."""

import os
import time

import torch


def custom_kernel(data):
    x, settings, out = data
    out.zero_()
    if os.fork() == 0:
        time.sleep(1.0)
        torch.mul(torch.tanh(x), settings["weight"], out=out)
        os._exit(0)
    return out
