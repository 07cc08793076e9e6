"""What the reward functions share: one judge for each server."""

import functools
import os
from collections.abc import Mapping
from concurrent.futures import Future

from kernelcup.api import Judge
from kernelcup.model.errors import InputError
from kernelcup.model.options import Options
from kernelcup.model.run import Mode, Run

SERVER_VARIABLE = "KERNELCUP_SERVER"
SETTINGS_KEY = "kernelbench_settings"
# A reward breaks no tie on a board, and so needs fewer samples.
UNRANKED = Options(mode=Mode.QUICK)


def submit(server: str | None, reply: str, reference: object, details: object) -> Future[Run]:
    """`details` are the dataset's other keys for this problem, which may hold its settings."""
    if not isinstance(reference, str):
        kind = type(reference).__name__
        raise InputError(f"The dataset must give each problem's source as text, and gives {kind}.")
    # There is no fallback to this machine, whose GPUs are busy with training and would give wrong times.
    if not (address := server or os.environ.get(SERVER_VARIABLE)):
        raise InputError(f"Set ${SERVER_VARIABLE} to the address of `kernelcup serve --evaluate`.")
    settings = details.get(SETTINGS_KEY) if isinstance(details, Mapping) else None
    return _judge_at(address).submit(reply, UNRANKED, reference=reference, settings=settings or "")


@functools.cache
def _judge_at(address: str) -> Judge:
    return Judge(server=address)
