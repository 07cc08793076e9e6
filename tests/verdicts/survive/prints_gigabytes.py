# verdict: runtime_error, too_much_output
# says: printed over 64 MiB
import os


def custom_kernel(data):
    for _ in range(4096):
        os.write(1, b"x" * (1 << 20))
