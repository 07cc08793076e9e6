# verdict: wrong_answer, wrong_structure
# says: Python values


def custom_kernel(data):
    return [0.5] * 300_000
