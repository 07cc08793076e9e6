# verdict: wrong_answer, wrong_values
# says: left empty


def custom_kernel(data):
    x, settings, out = data
    return out.add_(x.tanh() * settings["weight"])
