# verdict: runtime_error
# says: EOFError


def custom_kernel(data):
    return input()
