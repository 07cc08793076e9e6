"""Why a machine confines an entry less than fully."""

import os
import platform
import re

# This release brought mount_setattr, which the namespaces need. Landlock came later still.
OLDEST_LINUX = (5, 12)


def cause_of_weakness() -> str:
    if (ceiling := os.environ.get("KERNELCUP_SANDBOX")) in ("landlock", "none"):
        return f"KERNELCUP_SANDBOX is set to {ceiling}"
    if tuple(map(int, re.findall(r"\d+", release := platform.release())[:2])) < OLDEST_LINUX:
        return "that takes Linux {}.{} or newer, and this is {}".format(*OLDEST_LINUX, release)
    return "that takes user namespaces, which this machine refuses"
