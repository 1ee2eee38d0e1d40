"""The store in a SQLite file."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager

from essessey_sync.errors import StoreUnavailable
from essessey_sync.stores.base import DEFAULT_CAPACITY, DEFAULT_TTL
from essessey_sync.stores.sql.store import SQLStore
from essessey_sync.stores.sqlite.database import BUSY_TIMEOUT, Database
from essessey_sync.stores.sqlite.session import SQLiteSession
from essessey_sync.stores.tables import ERASED
from essessey_sync.stores.turns import TurnRecord

# Deleting needs room too, so the store leaves an eighth of the disk free, within these bounds.
# New turns stop at twice as much, which leaves the live ones room to finish.
_MIN_RESERVE, _MAX_RESERVE = 2 * 1024 * 1024, 64 * 1024 * 1024
_AMPLE_BYTES = 1024 * 1024 * 1024  # With so much free, one look at the disk a second is enough.
_REBUILD_BYTES = 32 * 1024 * 1024  # Rebuilding a larger file would hold up writers for too long.


class SQLiteEventStore(SQLStore):
    """A store in a file of its own, on a local disk, that only its owner can read."""

    write_interval = 0.012

    _busy_poll, _quiet_poll, _poll_per_turn = 0.005, 0.015, 2e-5

    def __init__(
        self,
        path: str | os.PathLike[str],
        capacity: int = DEFAULT_CAPACITY,
        *,
        ttl: float = DEFAULT_TTL,
    ) -> None:
        super().__init__(capacity, ttl)
        self._database = Database(path)
        self._ample_until = 0.0

    def close(self) -> None:
        self._database.close()

    def erase(self, owner_key: str, stream_key: str | None = None) -> list[TurnRecord]:
        erased = super().erase(owner_key, stream_key)
        deadline = time.monotonic() + BUSY_TIMEOUT
        # If another program goes on reading for longer, a later purge empties the log.
        while not self._database.empty_log() and time.monotonic() < deadline:
            time.sleep(0.005)
        return erased

    def purge(self) -> bool:
        has_more = super().purge() | self._database.shrink()
        if not has_more:
            self._scrub()
        self._database.empty_log()  # It has copies of what was deleted, here or by another process.
        return has_more

    @contextmanager
    def _session(self, *, write: bool = False) -> Iterator[SQLiteSession]:
        if write and not self._has_room(0, new_turn=True):
            self._database.empty_log()  # Or a series of deletions would fill the disk with it.
        with self._database.transaction() if write else self._database.connection() as db:
            yield SQLiteSession(db, writes=write)

    def _scrub(self) -> None:
        """Rebuild the file if turns have been erased since the last time, and it is small enough.

        SQLite overwrites a deleted row, but not the copies that it may have left in the unused part
        of other pages when it moved that row earlier.
        """
        with self._session() as session:
            erased = session.select("id", f"{{turns}} WHERE ending = '{ERASED}' AND sealed = ''")
        size = os.path.getsize(self._database.path) if erased else 0
        if erased and size <= _REBUILD_BYTES and self._has_room(size, new_turn=False):
            self._database.rebuild()
            with self._step(write=True) as tables:
                for turn in tables.progress([turn_id for (turn_id,) in erased]).values():
                    tables.update(turn, sealed=ERASED)

    def _check_room(self, size: int, *, new_turn: bool) -> None:
        if self._has_room(size, new_turn=new_turn):
            return
        with self._session(write=True) as session:
            self._delete_expired_streams(session)
        self.purge()
        if not self._has_room(size, new_turn=new_turn):
            raise StoreUnavailable(
                f"The disk of the SQLite store at {self._database.path} is nearly full. "
                "There will be room again when older turns have expired."
            )

    def _has_room(self, size: int, *, new_turn: bool) -> bool:
        if time.monotonic() < self._ample_until:
            return True
        try:
            disk = shutil.disk_usage(os.path.dirname(self._database.path))
        except OSError:
            return True  # Opening the file will say what is wrong.
        if disk.free > _AMPLE_BYTES:
            self._ample_until = time.monotonic() + 1
        reserve = min(max(disk.total // 8, _MIN_RESERVE), _MAX_RESERVE) * (2 if new_turn else 1)
        # Whatever is written to the log is written again to the file.
        return disk.free >= reserve + self._database.log_size + 2 * size
