# verdict: runtime_error, exception
# says: synchronise
import torch


def custom_kernel(data):
    torch.cuda.synchronise()
