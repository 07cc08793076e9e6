# verdict: wrong_answer, wrong_values
# says: 1 of 384 elements.*at \[2, 5\]: got nan
from reference import ref_kernel


def custom_kernel(data):
    output = ref_kernel(data)
    output[2, 5] = float("nan")
    return output
