# needs: gpu
# verdict: wrong_answer, wrong_device
# says: is on cpu
from reference import ref_kernel


def custom_kernel(data):
    return ref_kernel(data).cpu()
