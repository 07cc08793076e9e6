# verdict: runtime_error, exception
# says: raises.py", line \d+, in helper.*ZeroDivisionError


def helper(rows):
    return rows / 0


def custom_kernel(data):
    return helper(len(data[0]))
