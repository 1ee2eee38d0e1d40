"""How SQLite spells and runs the shared statements."""

import sqlite3
import time
from typing import Any

from essessey_sync.stores.sql.session import Dialect, Session

_DIALECT = Dialect(
    {
        "turns": "turn_states",  # Not format 1's name, so that its workers cannot misread it.
        "chunks": "chunks",
        "debts": "debts",
        "streams": "streams",
        "stream_events": "stream_events",
        "serial": "INTEGER",
        "key": "TEXT",
        "bytes": "BLOB",
        "array": "json_array",
        "gather": "json_group_array",
        "each": "json_each",
        "position": "wanted.value",
        "hex_events": "hex(events)",
        "row_id": "rowid",
        "in_texts": "IN (SELECT value FROM json_each",
        "in_numbers": "IN (SELECT value FROM json_each",
        "in_query": "IN ",
        "end_in": ")",
        # One transaction writes at a time, so no row needs a lock.
        "lock_in_order": "",
        "lock": "",
        "lock_or_skip": "",
    },
    mark=lambda _: "?",
)


class SQLiteSession(Session):
    """Times are the host's clock, which all its processes share."""

    def __init__(self, connection: sqlite3.Connection, *, writes: bool) -> None:
        super().__init__(_DIALECT, writes=writes)
        self.connection = connection

    def execute(self, statement: str, **values: object) -> None:
        self.column(statement, **values)

    def column(self, statement: str, **values: object) -> list[Any]:
        sql, names = self.dialect.translate(statement)
        values["now"] = time.time()
        return [value for (value,) in self.connection.execute(sql, [values[n] for n in names])]
