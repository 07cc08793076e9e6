# verdict: compile_error
# says: must define `custom_kernel\(data\)`


def custom_kernal(data):
    return data
