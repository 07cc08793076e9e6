# verdict: runtime_error, exception
# says: EOFError


def custom_kernel(data):
    return input()
