# verdict: runtime_error, too_many_processes
# says: over 256 processes
import subprocess


def custom_kernel(data):
    subprocess.run("for n in $(seq 400); do sleep 30 & done; wait", shell=True, check=True)
