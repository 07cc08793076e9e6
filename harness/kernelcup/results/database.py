"""Opens and migrates the SQLite file behind a store, and names it in errors. Any thread may use it."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from kernelcup.model.errors import InputError
from kernelcup.model.submission import name_key
from kernelcup.results import schema
from kernelcup.results.early_runs import migrate_run

APPLICATION_ID = int.from_bytes(b"kcup")
BUSY_S = 120.0
# Checking every page of a larger store would slow every command.
CHECKED_BYTES = 32 << 20


def files_of(path: Path) -> list[Path]:
    """Lists the database and the files in which SQLite may keep parts of it."""
    return [Path(f"{path.resolve()}{suffix}") for suffix in ("", "-journal", "-wal", "-shm")]


class StoreUnusable(InputError):
    """The store's disk is full or gone, or another program holds the store."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"The store {path} cannot be used: {reason}.")
        self.reason = reason


class Database:
    def __init__(self, path: Path, writing: bool) -> None:
        """A database that is only read is neither created nor migrated on the disk."""
        self._path = path
        self._lock = threading.RLock()
        self._writer: int | None = None
        self._idle_readers: list[sqlite3.Connection] | None = None
        with self.naming_errors():
            if writing:
                path.parent.mkdir(parents=True, exist_ok=True)
            nbytes = path.stat().st_size if path.exists() else 0
            self._connection = _connect(path.absolute() if nbytes or writing else ":memory:")
            try:
                self._prepare(writing, check=0 < nbytes <= CHECKED_BYTES)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with self._lock:
            readers, self._idle_readers = self._idle_readers, None
            if readers is not None:
                for reader in readers:
                    reader.close()
                # This folds the log back into the one file, unless another program has the store open.
                with contextlib.suppress(sqlite3.Error):
                    self._connection.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE")
            self._connection.close()

    def read_beside_writes(self) -> None:
        """From now on a query outside a transaction waits for no other thread, as a server needs."""
        self.query("PRAGMA journal_mode = WAL")
        self._idle_readers = []

    def query(self, query: str, **values: object) -> list[Any]:
        with self.naming_errors(), self._own_connection() as connection:
            return connection.execute(query, values).fetchall()

    def put(self, table: str, **row: object) -> None:
        """Inserts the row, unless the table has its key already."""
        columns, values = ", ".join(row), ", ".join(f":{column}" for column in row)
        self.query(f"INSERT INTO {table} ({columns}) VALUES ({values}) ON CONFLICT DO NOTHING", **row)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Keeps other writers out. All of its changes or none reach the disk when the outermost one ends."""
        with self._lock:
            if self._connection.in_transaction:
                yield
                return
            with self.naming_errors(), self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                self._writer = threading.get_ident()
                try:
                    yield
                finally:
                    self._writer = None

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, sqlite3.ProgrammingError, OSError) as error:
            raise StoreUnusable(self._path, str(error)) from None
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise InputError(f"The store {self._path} is damaged ({error}). It was left untouched.") from None

    @contextlib.contextmanager
    def _own_connection(self) -> Iterator[sqlite3.Connection]:
        if (idle := self._idle_readers) is None or self._writer == threading.get_ident():
            with self._lock:
                yield self._connection
            return
        try:
            reader = idle.pop()
        except IndexError:
            reader = _connect(self._path.absolute())
        try:
            yield reader
        finally:
            idle.append(reader)

    def _prepare(self, writing: bool, check: bool) -> None:
        version = self._version()
        if check and (finding := self.query("PRAGMA quick_check(1)")[0][0]) != "ok":
            raise sqlite3.DatabaseError(" ".join(finding.split()))
        # With FULL, a power cut could bring a deleted journal back, and undo a commit.
        self.query("PRAGMA synchronous = EXTRA")
        if version == len(schema.MIGRATIONS):
            return
        if not writing:
            with contextlib.closing(self._connection) as on_disk:
                self._connection = _connect(":memory:")
                on_disk.backup(self._connection)
        with self.transaction():
            # The version is read again, since another process may have migrated the store meanwhile.
            for statement in (line for step in schema.MIGRATIONS[self._version() :] for line in step):
                self.query(statement)
            self.query(f"PRAGMA application_id = {APPLICATION_ID}")
            self.query(f"PRAGMA user_version = {len(schema.MIGRATIONS)}")

    def _version(self) -> int:
        ((owner, version, tables),) = self.query(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if owner != APPLICATION_ID and (owner or tables):
            raise InputError(
                f"{self._path} is another program's database, not a store. It was left untouched."
            )
        if version > len(schema.MIGRATIONS):
            raise InputError(
                f"The store {self._path} is from a newer kernelcup (format {version}; this one knows "
                f"{len(schema.MIGRATIONS)}). It was left untouched: upgrade to open it."
            )
        return int(version)


def _connect(location: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(location, timeout=BUSY_S, isolation_level=None, check_same_thread=False)
    connection.create_function("name_key", 1, name_key, deterministic=True)
    connection.create_function(
        "migrate_run", 1, lambda document: as_text(migrate_run(msgspec.json.decode(document)))
    )
    return connection


def as_text(value: object) -> str:
    return msgspec.json.encode(value).decode()
