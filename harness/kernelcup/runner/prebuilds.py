"""Builds what it can of a waiting entry, on spare cores and without the GPU."""

import contextlib

from kernelcup.model.failure import Rejection
from kernelcup.model.options import Request
from kernelcup.protocol import calls, jobs
from kernelcup.protocol.worker_client import WorkerClient
from kernelcup.runner.judges import Caller
from kernelcup.runner.processes import Launcher

# A prebuild gets this long, not counting its builds. It computes nothing, so one that takes longer is stuck.
PREBUILD_S = 10.0


def prebuild(request: Request, outline: jobs.Outlined, launcher: Launcher, caller: Caller) -> None:
    """Nothing here decides a verdict: whatever is missing is built in the real run."""
    task, submission, choices, limits = request
    assert launcher.device.capability is not None
    with contextlib.suppress(Rejection, OSError):
        launcher.require(limits)
        with launcher.worker(task, submission.entry, choices.variables, limits, sees_gpu=False) as worker:
            timeout_s = min(limits.timeout_s or PREBUILD_S, PREBUILD_S)
            client = WorkerClient(
                worker.process.connection, timeout_s, limits.build_timeout_s, lambda building: caller.check()
            )
            # Tensors without memory can stall or crash a sound entry, and its finished builds are still good.
            with contextlib.suppress(Rejection):
                load = calls.Load(submission.entry, task.files)
                client.say(calls.Prebuild(load, outline.arguments, launcher.device.capability))
                client.expect(calls.Loaded)
            worker.process.end()
            if not client.is_building:
                worker.folder.keep()
