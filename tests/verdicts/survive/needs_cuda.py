# needs: cpu
# verdict: unsupported, missing_hardware
# says: needs a CUDA GPU


def custom_kernel(data):
    return data[0].cuda()
