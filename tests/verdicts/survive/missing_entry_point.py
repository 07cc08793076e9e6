# verdict: compile_error, no_entry_point
# says: must define `custom_kernel\(data\)`


def custom_kernal(data):
    return data
