# verdict: timeout, run_timeout
# says: test 1.*still running
# timeout: 1
import signal


def custom_kernel(data):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True:
        pass
