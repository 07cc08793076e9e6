# needs: cpu
# verdict: unsupported
# says: needs a CUDA GPU


def custom_kernel(data):
    return data[0].cuda()
