# verdict: runtime_error, crash
# says: SIGSEGV
import ctypes


def custom_kernel(data):
    return ctypes.string_at(1)
