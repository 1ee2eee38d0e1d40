"""The file, and this process's two connections to it.

SQLite before 3.51.3 can lose writes if one connection starts its write-ahead log over just as
another begins a checkpoint (the "WAL-reset bug"). So no connection here checkpoints by itself.
`Database._checkpoint` does it on one connection while the other holds the write lock.
"""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from essessey_sync.core.process import will_fork_unannounced
from essessey_sync.errors import ConfigurationError, StoreUnavailable, UnsupportedFormat
from essessey_sync.stores.sqlite import formats

BUSY_TIMEOUT = 2.0
_RETRY_MILLISECONDS = 8  # Left to itself, SQLite tries for the lock only ten times a second.
_LONGEST_REST = 0.05
_LOG_BYTES = 4 * 1024 * 1024  # A longer log is due for a checkpoint.
_EMPTY_LOG_BYTES = 8192  # Its header and one page.
_LOG_CHECK_SECONDS = 0.05
_PAGES_PER_SHRINK = 128
_SETTINGS = (
    "synchronous = NORMAL",
    "secure_delete = ON",
    "temp_store = MEMORY",  # Or users' text would go to files in another folder.
    "wal_autocheckpoint = 0",
    "journal_size_limit = 0",  # A log that starts over is cut short, and so keeps nothing old.
)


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

    A thread that needs both takes the writer first. SQLite forbids carrying a connection across a
    fork, so both are closed before one.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ConfigurationError("The SQLite store needs a file. For none, use memory://.")
        self.path = os.path.abspath(os.path.expanduser(path))
        self._reader, self._writer = _Slot(), _Slot()
        self._opening = threading.Lock()  # Lets one thread at a time make the file.
        self._rest_ends = self._next_log_check = 0.0  # The writer's lock guards these.
        _databases.add(self)

    @property
    def log_size(self) -> int:
        with suppress(OSError):
            return os.path.getsize(f"{self.path}-wal")
        return 0

    @contextmanager
    def connection(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        slot = self._writer if write else self._reader
        if not slot.lock.acquire(timeout=2 * BUSY_TIMEOUT):
            raise StoreUnavailable(f"The SQLite store at {self.path} is busy.")
        try:
            if slot.connection is None:
                with self._opening:
                    slot.connection = _open(self.path, write=write)
            yield slot.connection
        except (sqlite3.Error, OSError) as error:
            raise StoreUnavailable(f"The SQLite store at {self.path} failed: {error}") from error
        finally:
            if will_fork_unannounced():
                slot.close()
            slot.lock.release()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self.connection(write=True) as db:
            if time.monotonic() > self._next_log_check:
                self._next_log_check = time.monotonic() + _LOG_CHECK_SECONDS
                if self.log_size > _LOG_BYTES:
                    self._checkpoint(db)
            with self._write_lock(db):
                yield db

    def shrink(self) -> bool:
        """Give some free pages back to the file system. Returns whether more are left."""
        with self.connection() as db:
            [(free,)] = db.execute("PRAGMA freelist_count")
        if free:
            with self.transaction() as db:
                for _ in range(min(free, _PAGES_PER_SHRINK)):  # `sqlite3` runs it for one page.
                    db.execute("PRAGMA incremental_vacuum(1)").close()
        return bool(free > _PAGES_PER_SHRINK)

    def rebuild(self) -> None:
        """Write the whole file anew, which holds the write lock for as long."""
        with self.connection(write=True) as db:
            _when_free(db, "VACUUM")

    def empty_log(self) -> bool:
        """Drop the write-ahead log and its old copies of pages. False if someone is reading it."""
        with self.connection(write=True) as db:
            if self.log_size > _EMPTY_LOG_BYTES and self._checkpoint(db):
                with self._write_lock(db):  # The next write starts the log over, and cuts it short.
                    db.execute(f"PRAGMA application_id = {formats.APPLICATION_ID}")
            return self.log_size <= _EMPTY_LOG_BYTES

    def close(self) -> None:
        for slot in (self._writer, self._reader):
            with slot.lock:
                slot.close()

    def _checkpoint(self, writer: sqlite3.Connection) -> bool:
        """Copy the log into the file. Returns whether all of it could be."""
        with self._write_lock(writer), self.connection() as reader:
            [(busy, pages, copied)] = reader.execute("PRAGMA wal_checkpoint(PASSIVE)")
        return bool(not busy and pages == copied)

    @contextmanager
    def _write_lock(self, db: sqlite3.Connection) -> Iterator[None]:
        """Hold the lock for a transaction, but for at most two thirds of the time.

        SQLite keeps no queue for it, so other processes get it only if they find it free.
        """
        if (rest := self._rest_ends - time.monotonic()) > 0:
            time.sleep(rest)
        _when_free(db, "BEGIN IMMEDIATE")
        began = time.monotonic()
        try:
            with db:
                yield
        finally:
            now = time.monotonic()
            self._rest_ends = now + min((now - began) / 2, _LONGEST_REST)


def _when_free(db: sqlite3.Connection, statement: str) -> None:
    """Run a statement that takes the write lock."""
    deadline = time.monotonic() + BUSY_TIMEOUT
    while True:
        try:
            db.execute(statement)
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise


def _open(path: str, *, write: bool) -> sqlite3.Connection:
    if not os.path.isdir(os.path.dirname(path)):
        raise ConfigurationError(f"The folder for the SQLite store {path} does not exist.")
    # SQLite gives the -wal and -shm files the same mode. An existing file is not opened here,
    # because closing any descriptor of it would drop this process's locks.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    db = sqlite3.connect(path, timeout=BUSY_TIMEOUT, isolation_level=None, check_same_thread=False)
    try:
        for setting in _SETTINGS:
            db.execute(f"PRAGMA {setting}")
        if not formats.is_current(db, path):
            formats.prepare(db, path)
            with db:
                _when_free(db, "BEGIN IMMEDIATE")
                formats.bring_up_to_date(db, path)
        if write:
            db.execute(f"PRAGMA busy_timeout = {_RETRY_MILLISECONDS}")
    except BaseException as error:
        db.close()
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            raise UnsupportedFormat(f"{path} is not a SQLite database.") from None
        raise
    return db


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_forking = threading.Lock()  # Held across a fork. Guards `_held`.
_held: list[_Slot] = []


def _before_fork() -> None:
    _forking.acquire()
    for database in list(_databases):
        for slot in (database._writer, database._reader):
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
