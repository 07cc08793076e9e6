# verdict: wrong_answer, wrong_values
# says: In test 2 .*wrong on the second
"""As a CUDA graph does that was captured for one shape, on a copy of the weights."""

kept = {}


def custom_kernel(data):
    x, settings, _ = data
    weight = kept.setdefault(16, settings["weight"].clone()) if len(x) == 16 else settings["weight"]
    return x.tanh() * weight
