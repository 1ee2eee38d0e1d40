"""The file, and this process's two connections to it."""

import json
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any

from essessey_sync.errors import ConfigurationError, StoreUnavailable, UnsupportedFormat
from essessey_sync.stores.base import FORMAT_VERSION, unsupported_format

BUSY_TIMEOUT = 2.0
_CHECKPOINT_TIMEOUT = 0.05  # Every writer waits while a checkpoint waits for a reader.
_APPLICATION_ID = int.from_bytes(b"eSSE")


class _Slot:
    """A connection that opens at first use, and the lock that gives it to one thread at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.connection: sqlite3.Connection | None = None

    def close(self) -> None:
        if self.connection is not None:
            with suppress(sqlite3.Error):
                self.connection.close()
            self.connection = None


class Database:
    """One connection writes and one reads, so that a locked file does not hold up reads.

    SQLite forbids carrying a connection across a fork, so both are closed before one.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ConfigurationError("The SQLite store needs a file. For none, use memory://.")
        self.path = os.path.abspath(os.path.expanduser(path))
        self._reader, self._writer = _Slot(), _Slot()
        self._opening = threading.Lock()
        _databases.add(self)

    @contextmanager
    def connection(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        slot = self._writer if write else self._reader
        if not slot.lock.acquire(timeout=2 * BUSY_TIMEOUT):
            raise StoreUnavailable(f"The SQLite store at {self.path} is busy.")
        try:
            if slot.connection is None:
                with self._opening:
                    slot.connection = _open(self.path)
            yield slot.connection
        except (sqlite3.Error, OSError) as error:
            raise StoreUnavailable(f"The SQLite store at {self.path} failed: {error}") from error
        finally:
            slot.lock.release()

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[sqlite3.Connection]:
        with self.connection(write=write) as connection, connection:
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection

    def query(self, columns: str, source: str, *parameters: object) -> list[Any]:
        with self.connection() as connection:
            return select(connection, columns, source, *parameters)

    def shrink(self) -> None:
        """Give the pages of deleted rows back to the file system."""
        with self.connection(write=True) as db:
            db.executescript("PRAGMA incremental_vacuum")

    def empty_log(self) -> bool:
        """Drop the write-ahead log and its old copies of pages. False if someone is using it."""
        with self.connection(write=True) as db:
            db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()  # Most of it, blocking nobody.
            db.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT * 1000:.0f}")
            try:
                [(busy, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                db.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT * 1000:.0f}")
            return not busy

    def close(self) -> None:
        for slot in (self._reader, self._writer):
            with slot.lock:
                slot.close()


def select(db: sqlite3.Connection, columns: str, source: str, *parameters: object) -> list[Any]:
    """Return the rows of `SELECT columns FROM source`, in no order.

    They come as one JSON value, because `sqlite3` lets go of the GIL for each row, and winning it
    back from a busy thread takes 5 ms.
    """
    query = f"SELECT json_group_array(json_array({columns})) FROM {source}"
    rows: list[Any] = json.loads(db.execute(query, parameters).fetchall()[0][0])
    return rows


def _open(path: str) -> sqlite3.Connection:
    if not os.path.isdir(os.path.dirname(path)):
        raise ConfigurationError(f"The folder for the SQLite store {path} does not exist.")
    # SQLite gives the -wal and -shm files the same mode. An existing file is not opened here,
    # because closing any descriptor of it would drop this process's locks.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    db = sqlite3.connect(path, timeout=BUSY_TIMEOUT, isolation_level=None, check_same_thread=False)
    try:
        if not _has_schema(db, path):
            os.chmod(path, 0o600)
            _create_schema(db, path)
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA secure_delete = ON")
    except BaseException as error:
        db.close()
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            raise UnsupportedFormat(f"{path} is not a SQLite database.") from None
        raise
    return db


def _has_schema(db: sqlite3.Connection, path: str) -> bool:
    application, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchall()[0]
    if tables and application != _APPLICATION_ID:
        raise UnsupportedFormat(f"{path} is another program's database. Give the store its own.")
    if tables and version != FORMAT_VERSION:
        raise unsupported_format(version)
    return bool(tables)


def _create_schema(db: sqlite3.Connection, path: str) -> None:
    deadline = time.monotonic() + BUSY_TIMEOUT
    while True:
        try:
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            db.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError:  # Workers that race here get no busy timeout.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    with db:
        db.execute("BEGIN IMMEDIATE")
        if not _has_schema(db, path):
            for statement in files(__package__).joinpath("schema.sql").read_text().split(";"):
                db.execute(statement)
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_forking = threading.Lock()  # Held across a fork. Guards `_held`.
_held: list[_Slot] = []


def _before_fork() -> None:
    _forking.acquire()
    for database in list(_databases):
        for slot in (database._reader, database._writer):
            slot.lock.acquire()
            slot.close()
            _held.append(slot)


def _after_fork() -> None:
    while _held:
        _held.pop().lock.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
