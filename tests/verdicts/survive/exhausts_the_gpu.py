# needs: gpu
# verdict: out_of_memory, gpu_memory
# says: entry used up the GPU's memory
import torch


def custom_kernel(data):
    return torch.empty(1 << 42, device="cuda")
