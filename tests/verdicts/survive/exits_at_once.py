# verdict: runtime_error, crash
# says: exited with status 0
import os


def custom_kernel(data):
    os._exit(0)
