"""Opens and migrates the SQLite file behind a store, and names it in errors. Any thread may use it."""

import contextlib
import logging
import os
import re
import sqlite3
import threading
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from typing_extensions import Self

from kernelcup.model.errors import InputError
from kernelcup.model.submission import moment, name_key, new_id
from kernelcup.results import schema
from kernelcup.results.early_runs import migrate_run

APPLICATION_ID = int.from_bytes(b"kcup", "big")
BUSY_S = 120.0
# Checking every page of a larger store would slow every command.
CHECKED_BYTES = 32 << 20

LOG_MISSING = (
    "Warning: a server was using {path}, and its log, {path}-wal, is not beside it. If this is a copy, it "
    "lacks what came last. `kernelcup backup` makes a whole copy of the original."
)


def files_of(path: Path) -> list[Path]:
    """Lists the database and the files in which SQLite may keep parts of it."""
    return [Path(f"{path.resolve()}{suffix}") for suffix in ("", "-journal", "-wal", "-shm")]


def private_files(path: Path) -> list[Path]:
    """Lists what no entry may read: the store, and the files of its contests, which hold hidden cases."""
    contests = []
    # A store of an earlier format knows no such file, and whoever opens a damaged one will say so.
    if path.is_file():
        with contextlib.suppress(sqlite3.Error), contextlib.closing(_connect(path.absolute())) as connection:
            contests = connection.execute("SELECT DISTINCT file FROM contests WHERE file NOTNULL").fetchall()
    return [*files_of(path), *(Path(os.fsdecode(file)) for (file,) in contests)]


def back_up(path: Path, copy: Path) -> None:
    """Copies the store as it is at one moment, in its own format, whoever is writing to it meanwhile."""
    draft = copy.with_name(f".kernelcup-{new_id()}").absolute()
    try:
        with contextlib.closing(_connect(path.absolute())) as connection:
            connection.execute("VACUUM INTO CAST(? AS TEXT)", [os.fsencode(draft)])
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(copy)
    except (sqlite3.Error, OSError) as error:
        raise InputError(f"{path} cannot be copied to {copy}: {error}.") from None
    finally:
        draft.unlink(missing_ok=True)


class StoreUnusable(InputError):
    """The store's disk is full or gone, or another program holds the store."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"The store {path} cannot be used: {reason}.")
        self.reason = reason


class Database:
    def __init__(self, path: Path, writing: bool = False) -> None:
        """A database that is only read need not exist, and is neither created nor migrated on the disk."""
        self.path = path
        self._lock = threading.RLock()
        self._writer: int | None = None
        self._idle_readers: list[sqlite3.Connection] | None = None
        self._has_failed = False
        has_log = Path(f"{path.resolve()}-wal").exists()
        # A copy that lacks its log stays marked as such until someone writes to it.
        self._folds_log = False
        with self.naming_errors():
            if writing:
                path.parent.mkdir(parents=True, exist_ok=True)
            nbytes = path.stat().st_size if path.exists() else 0
            self._connection = _connect(path.absolute() if nbytes or writing else ":memory:")
            try:
                if not has_log and self.query("PRAGMA journal_mode") == [("wal",)]:
                    logging.getLogger(__name__).warning(LOG_MISSING.format(path=path))
                self._prepare(writing, check=0 < nbytes <= CHECKED_BYTES)
                self._folds_log = writing or has_log
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            readers, self._idle_readers = self._idle_readers, None
            for reader in readers or ():
                reader.close()
            if self._folds_log:
                # This folds a server's log back into the one file, unless another program has the store open.
                with contextlib.suppress(sqlite3.Error):
                    self._connection.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE")
            self._connection.close()

    def read_beside_writes(self) -> None:
        """From now on a query outside a transaction waits for no other thread, as a server needs."""
        self.query("PRAGMA journal_mode = WAL")
        self._idle_readers = []

    def query(self, query: str, **values: object) -> list[Any]:
        """A time is given to SQLite as text, and a collection as JSON, which `IN :name` looks through."""
        query = re.sub(r" IN (:\w+)", r" IN (SELECT value FROM json_each(\1))", query)
        with self.naming_errors(), self._own_connection() as connection:
            return connection.execute(query, {name: _bound(values[name]) for name in values}).fetchall()

    def write(self, query: str, **values: object) -> list[Any]:
        with self.transaction():
            return self.query(query, **values)

    def put(self, table: str, **row: object) -> None:
        """Inserts the row, unless the table has its key already."""
        columns, values = ", ".join(row), ", ".join(f":{column}" for column in row)
        self.write(f"INSERT INTO {table} ({columns}) VALUES ({values}) ON CONFLICT DO NOTHING", **row)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Keeps other writers out. All of its changes or none reach the disk when the outermost one ends."""
        with self._lock:
            if self._connection.in_transaction:
                yield
                return
            try:
                with self.naming_errors(), self._connection:
                    self._connection.execute("BEGIN IMMEDIATE")
                    self._writer = threading.get_ident()
                    yield
            except StoreUnusable:
                self._has_failed = True
                raise
            finally:
                self._writer = None

    def check_writable(self) -> None:
        """Raises if a write has failed, and one still does."""
        if self._has_failed:
            self.write("UPDATE edits SET count = count + 1")
            self._has_failed = False

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, sqlite3.ProgrammingError, OSError) as error:
            raise StoreUnusable(self.path, str(error)) from None
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise InputError(f"The store {self.path} is damaged ({error}). It was left untouched.") from None

    @contextlib.contextmanager
    def _own_connection(self) -> Iterator[sqlite3.Connection]:
        if (idle := self._idle_readers) is None or self._writer == threading.get_ident():
            with self._lock:
                yield self._connection
            return
        try:
            reader = idle.pop()
        except IndexError:
            reader = _connect(self.path.absolute())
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
                f"{self.path} is another program's database, not a store. It was left untouched."
            )
        if version > len(schema.MIGRATIONS):
            raise InputError(
                f"The store {self.path} is from a newer kernelcup (format {version}; this one knows "
                f"{len(schema.MIGRATIONS)}). It was left untouched: upgrade to open it."
            )
        return int(version)


def _connect(location: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(location, timeout=BUSY_S, isolation_level=None, check_same_thread=False)
    connection.create_function("name_key", 1, name_key, deterministic=True)
    connection.create_function("seconds", 1, lambda time: moment(time).timestamp())
    connection.create_function("migrate_run", 1, lambda run: _bound(migrate_run(msgspec.json.decode(run))))
    return connection


def _bound(value: object) -> Any:
    if isinstance(value, datetime):
        return value.isoformat(timespec="microseconds")
    is_collection = isinstance(value, list | set | dict | msgspec.Struct)
    return msgspec.json.encode(value).decode() if is_collection else value
