# verdict: out_of_memory, host_memory
# says: over 3 GB of the host's memory
# memory limit: 3
import time


def custom_kernel(data):
    hoard = [b"x" * 50_000_000 for _ in range(80)]
    time.sleep(30)
    return len(hoard)
