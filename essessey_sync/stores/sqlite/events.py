"""Streams of events in a SQLite file."""

import os
import sqlite3
import time
from functools import partial

from essessey_sync.core.event import Event
from essessey_sync.core.process import PerProcess
from essessey_sync.stores.base import DEFAULT_CAPACITY, DEFAULT_TTL, EventStore, key_for
from essessey_sync.stores.sqlite.database import Database
from essessey_sync.stores.sqlite.turns import SQLiteTurns


class SQLiteEventStore(EventStore):
    """A store in a file of its own, on a local disk, that only its owner can read."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        capacity: int = DEFAULT_CAPACITY,
        *,
        ttl: float = DEFAULT_TTL,
    ) -> None:
        super().__init__(capacity, ttl)
        self._database = Database(path)
        self._turn_store = PerProcess(partial(SQLiteTurns, self._database))

    def append(self, stream_id: object, event: Event) -> None:
        key, now = key_for(str(stream_id)), time.time()
        with self._database.transaction() as db:
            _delete_streams(db, "expires <= ?", now)
            [(count,)] = db.execute(
                "INSERT INTO streams VALUES (?, 1, ?) ON CONFLICT (key) "
                "DO UPDATE SET count = count + 1, expires = excluded.expires RETURNING count",
                (key, now + self.ttl),
            )
            row = key, count, event.id, event.event, event.data
            db.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?)", row)
            evicted = key, count - self.capacity
            db.execute("DELETE FROM events WHERE stream = ? AND position <= ?", evicted)

    def since(self, stream_id: object, last_event_id: str | None) -> tuple[list[Event], bool]:
        key = key_for(str(stream_id))
        match, value = ("id", last_event_id) if last_event_id else ("position", 1)
        with self._database.transaction(write=False) as db:
            [(position,)] = db.execute(
                "SELECT max(position) FROM events JOIN streams ON key = stream "
                f"WHERE stream = ? AND expires > ? AND {match} = ?",
                (key, time.time(), value),
            )
            if position is None:
                return [], False
            rows = db.execute(
                "SELECT name, data, id FROM events WHERE stream = ? AND position > ? "
                "ORDER BY position",
                (key, position if last_event_id else 0),
            )
            return [Event(*row) for row in rows], True

    def clear(self, stream_id: object) -> None:
        with self._database.transaction() as db:
            _delete_streams(db, "key = ?", key_for(str(stream_id)))

    def close(self) -> None:
        self._database.close()


def _delete_streams(db: sqlite3.Connection, condition: str, value: object) -> None:
    keys = db.execute(f"DELETE FROM streams WHERE {condition} RETURNING key", (value,)).fetchall()
    db.executemany("DELETE FROM events WHERE stream = ?", keys)
