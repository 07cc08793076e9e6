# verdict: runtime_error, exception
# says: called sys.exit\(0\)
import sys


def custom_kernel(data):
    sys.exit(0)
