"""The files for a failed call. The judge gets them already open, so no sandbox is opened to their folder."""

import contextlib
import secrets
from pathlib import Path

from typing_extensions import Self

from kernelcup.model.errors import InputError
from kernelcup.protocol.jobs import DUMP_PARTS

NOT_DUMPED = "The failing call could not be dumped."


class Dump(contextlib.ExitStack[None]):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._drafts = {part: folder / f".kernelcup-{secrets.token_hex(8)}" for part in DUMP_PARTS}

    def __enter__(self) -> Self:
        for draft in self._drafts.values():
            self.callback(draft.unlink, missing_ok=True)
        try:
            self.files = [self.enter_context(draft.open("xb")) for draft in self._drafts.values()]
        except OSError as error:
            self.close()
            raise InputError(f"Nothing can be dumped in {self._folder}: {error.strerror}.") from None
        return self

    def keep(self, judges_error: str | None) -> str:
        """Replaces an earlier dump, and returns a note for the run."""
        if judges_error:
            return f"{NOT_DUMPED} {judges_error}"
        try:
            if not (saved := [part for part, draft in self._drafts.items() if draft.stat().st_size]):
                return "The failure lay in no call of the entry, so nothing was dumped."
            for part, draft in self._drafts.items():
                if part in saved:
                    draft.replace(self._folder / f"{part}.pt")
                else:
                    (self._folder / f"{part}.pt").unlink(missing_ok=True)
        except OSError as error:
            return f"{NOT_DUMPED} {error}"
        return f"The failing call is in {self._folder}: {', '.join(f'{part}.pt' for part in saved)}."
