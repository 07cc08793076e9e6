"""Fetches a failed call from its judge, which gets open files: no sandbox is opened to the folder."""

import secrets
import typing
from pathlib import Path

from kernelcup.model.failure import Rejection
from kernelcup.model.options import Request
from kernelcup.protocol import jobs
from kernelcup.runner.caller import Caller
from kernelcup.runner.executor import Executor


def dump_failed_call(request: Request, folder: Path, executor: Executor, caller: Caller) -> str:
    """Returns a note for the run. An earlier dump is replaced only once this one is whole."""
    drafts = {part: folder / f".kernelcup-{secrets.token_hex(8)}" for part in typing.get_args(jobs.DumpPart)}
    try:
        for part, draft in drafts.items():
            with draft.open("xb") as file:
                executor.consult(request.task, jobs.Dump(part), request.limits, caller, [file])
        if not (saved := [part for part, draft in drafts.items() if draft.stat().st_size]):
            return "The failure lay in no call of the entry, so nothing was dumped."
        for part, draft in drafts.items():
            if part in saved:
                draft.replace(folder / f"{part}.pt")
            else:
                (folder / f"{part}.pt").unlink(missing_ok=True)
        return f"The failing call is in {folder}: {', '.join(f'{part}.pt' for part in saved)}."
    except (Rejection, OSError) as error:
        return f"The failing call could not be dumped. {error}"
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
