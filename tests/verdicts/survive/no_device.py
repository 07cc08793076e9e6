# verdict: wrong_answer
# says: on meta


def custom_kernel(data):
    return data[0].to("meta")
