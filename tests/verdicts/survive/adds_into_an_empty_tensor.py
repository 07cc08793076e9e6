# verdict: wrong_answer, wrong_values
# says: left empty


def custom_kernel(data):
    x, settings, _ = data
    return x.new_empty(x.shape).add_(x.tanh() * settings["weight"])
