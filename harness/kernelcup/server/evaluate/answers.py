"""The latest answers by their callers' ids, on disk, so that a restart loses none that was given."""

import contextlib
import logging
import sqlite3
from pathlib import Path
from typing import NamedTuple

from kernelcup.model.errors import InputError

KEPT_ANSWERS = 20_000

log = logging.getLogger(__name__)


class Kept(NamedTuple):
    digest: str
    """The digest of the request that it answers."""
    document: bytes


class Answers:
    def __init__(self, path: Path) -> None:
        self.trouble: str | None = None
        """Why the latest answer could not be kept."""
        try:
            self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._connection.executescript(
                """PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                   CREATE TABLE IF NOT EXISTS answers (id TEXT UNIQUE, digest TEXT, document BLOB)"""
            )
        except sqlite3.Error as error:
            raise InputError(f"The server cannot keep its answers in {path}: {error}.") from None

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._connection.close()

    def find(self, task_id: str) -> Kept | None:
        query = "SELECT digest, document FROM answers WHERE id = ?"
        row = self._connection.execute(query, [task_id]).fetchone()
        return Kept(*row) if row else None

    def keep(self, task_id: str, kept: Kept) -> None:
        """Whoever waits for the answer gets it even if the disk is full."""
        try:
            added = self._connection.execute("REPLACE INTO answers VALUES (?, ?, ?)", [task_id, *kept])
            self._connection.execute(
                "DELETE FROM answers WHERE rowid <= ? - ?", [added.lastrowid, KEPT_ANSWERS]
            )
            self.trouble = None
        except sqlite3.Error as error:
            self.trouble = f"An answer could not be kept: {error}."
            log.error(self.trouble)

    def forget(self, task_id: str) -> None:
        self._connection.execute("DELETE FROM answers WHERE id = ?", [task_id])
