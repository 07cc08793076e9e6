# verdict: runtime_error
# says: synchronise
import torch


def custom_kernel(data):
    torch.cuda.synchronise()
