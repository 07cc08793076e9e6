# needs: gpu
# verdict: timeout, run_timeout
# timeout: 2
import torch


def custom_kernel(data):
    torch.cuda._sleep(1 << 40)
    return data[0]
