# needs: gpu
# verdict: runtime_error, exception
# says: device-side assert
import torch


def custom_kernel(data):
    x = data[0]
    return x[torch.full((len(x),), 1000, device=x.device)]
