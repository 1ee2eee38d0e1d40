"""Makes a file a store in the present format, whether it is empty or in format 1."""

import os
import sqlite3
import time

from essessey_sync.core.event import Event
from essessey_sync.errors import UnsupportedFormat
from essessey_sync.stores.base import FORMAT_VERSION, unsupported_format
from essessey_sync.stores.packing import pack_events
from essessey_sync.stores.sqlite.session import SQLiteSession
from essessey_sync.stores.turns import TurnRecord, key_for

APPLICATION_ID = int.from_bytes(b"eSSE")
_RACE_SECONDS = 2.0

# A worker of format 1 checks the format only when it connects. On a connection that it already
# has, each of its statements now fails, with this missing table's name as the message.
_NOTICE = '"The store is in format 2, and this release reads format 1. Upgrade essessey_sync."'

# The logs stay where they are, so this takes no longer for a large file.
_FROM_FORMAT_1 = (
    "ALTER TABLE chunks ADD COLUMN saved INTEGER NOT NULL DEFAULT 0",
    """INSERT INTO {turns} SELECT number, id, holder, '', ending, suspect, deadline, ttl, stream,
        owner_key(header), ttl, 0, min(:now, deadline), cancel, 0,
        CASE ending WHEN '' THEN '' ELSE deadline - ttl END, 0, header FROM turns""",
    """INSERT INTO {stream_events}
        SELECT stream, position, key_for(id), packed(name, data, id) FROM events""",
    "DROP TABLE turns",
    "DROP TABLE events",
    f"CREATE VIEW turns AS SELECT * FROM {_NOTICE}",
    f"CREATE VIEW events AS SELECT * FROM {_NOTICE}",
)


def is_current(db: sqlite3.Connection, path: str) -> bool:
    """Raises `UnsupportedFormat` for a file that cannot be brought up to date."""
    return _format(db, path) == FORMAT_VERSION


def prepare(db: sqlite3.Connection, path: str) -> None:
    """Set what cannot be set within a transaction."""
    os.chmod(path, 0o600)
    deadline = time.monotonic() + _RACE_SECONDS
    while not _format(db, path):
        try:
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError:  # Workers that race here get no busy timeout.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def bring_up_to_date(db: sqlite3.Connection, path: str) -> None:
    """Call this within a transaction that writes. Of several processes, the first does the work."""
    found = _format(db, path)
    if found == FORMAT_VERSION:
        return
    session = SQLiteSession(db, writes=True)
    session.create_tables()
    if found == 1:
        db.create_function("key_for", 1, key_for)
        db.create_function("owner_key", 1, lambda text: TurnRecord.from_header(text).owner_key)
        db.create_function("packed", 3, lambda *fields: pack_events([Event(*fields)]))
        for statement in _FROM_FORMAT_1:
            session.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _format(db: sqlite3.Connection, path: str) -> int:
    """Return the file's format, or 0 if it is empty."""
    [(application, version, tables)] = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    )
    if tables and application != APPLICATION_ID:
        raise UnsupportedFormat(f"{path} is another program's database. Give the store its own.")
    if tables and version not in (1, FORMAT_VERSION):
        raise unsupported_format(version)
    return int(version) if tables else 0
