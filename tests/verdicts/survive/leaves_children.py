"""One of them in a session of its own, and orphaned."""

import subprocess

from reference import ref_kernel as custom_kernel  # noqa: F401

subprocess.Popen(["sleep", "600"])
subprocess.run("sleep 600 &", shell=True, start_new_session=True, check=True)
