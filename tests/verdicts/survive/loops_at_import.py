# verdict: timeout, run_timeout
# says: still running after 1 s
# timeout: 1
while True:
    pass
