"""How and why a machine confines an entry less than fully."""

import os
import platform
import re
import subprocess

from kernelcup.model.python import python_command

# This release brought mount_setattr, which the namespaces need. Landlock came later still.
OLDEST_LINUX = (5, 12)
# gVisor gives this as its kernel's version, whatever Linux it runs on.
GVISOR_VERSION = "#1 SMP Sun Jan 10 15:06:54 PST 2016"
TRIAL_PROGRAM = """
from kernelcup.sandbox.strength import strongest_sandbox
print(*strongest_sandbox().missing_protections)
"""


def missing_protections() -> list[str]:
    """A new Python tries the sandbox. In a fork of this one, conda's OpenMP could make it fail."""
    return subprocess.check_output(python_command(TRIAL_PROGRAM), text=True).split()


def cause_of_weakness() -> str:
    if (ceiling := os.environ.get("KERNELCUP_SANDBOX")) in ("landlock", "none"):
        return f"KERNELCUP_SANDBOX is set to {ceiling}"
    if platform.version() == GVISOR_VERSION:
        return (
            "this container runs on gVisor, which lacks the system calls for that. gVisor protects the host, "
            "but not what is in the container. Judge only trusted entries here, or use a virtual machine"
        )
    if tuple(map(int, re.findall(r"\d+", release := platform.release())[:2])) < OLDEST_LINUX:
        return "that takes Linux {}.{} or newer, and this is {}".format(*OLDEST_LINUX, release)
    return "that takes user namespaces, which this machine refuses"
