"""How Postgres spells and runs the shared statements.

Nothing here outlives a transaction: no setting, lock, prepared statement or LISTEN. So a pooler may
give each transaction another connection.
"""

import hashlib
import selectors
from typing import Any

from psycopg import OperationalError, errors, pq

from essessey_sync.stores.sql.session import Dialect, Session

TIMEOUT = 4.0
"""The server gives up a statement after so long, and a transaction whose process has gone quiet."""

TABLES = "turns", "chunks", "debts", "streams", "stream_events", "format"

_WORDS = {
    "serial": "BIGINT GENERATED ALWAYS AS IDENTITY",
    "key": 'TEXT COLLATE "C"',
    "bytes": "BYTEA",
    "array": "json_build_array",
    "gather": "json_agg",
    "each": "json_each_text",
    "position": "wanted.value::bigint",
    "hex_events": "encode(events, 'hex')",
    "row_id": "ctid",
    "in_texts": "= ANY (ARRAY(SELECT json_array_elements_text",
    "in_numbers": "= ANY (ARRAY(SELECT value::bigint FROM json_array_elements_text",
    "in_query": "= ANY (ARRAY",
    "end_in": "))",
    "lock_in_order": "ORDER BY number FOR UPDATE",  # So that two transactions cannot deadlock.
    "lock": "FOR UPDATE",
    "lock_or_skip": "FOR UPDATE SKIP LOCKED",
}
_NOW = "date_part('epoch', statement_timestamp())"

# These tables fill and empty faster than their statistics follow, so the planner is told to go by
# the indexes, in the order that each statement has.
_PLANNING = {"join_collapse_limit": "1", "jit": "off"} | {
    f"enable_{method}": "off" for method in ("seqscan", "bitmapscan", "hashjoin", "mergejoin")
}
_TIMEOUTS = "statement_timeout", "idle_in_transaction_session_timeout"
_SETTINGS = "SELECT " + ", ".join(
    [f"set_config('{name}', '{value}', true)" for name, value in _PLANNING.items()]
    + [f"set_config('{name}', :timeout, true)" for name in _TIMEOUTS]
)

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def dialect_for(prefix: str) -> Dialect:
    return Dialect(_WORDS | {name: f"{prefix}_{name}" for name in TABLES}, "${}".format, _NOW)


class PostgresSession(Session):
    """Sends its statements together, when one has to be answered, and waits with a timeout.

    psycopg's cursors would cost a round trip for each, and wait for ever on a dead route.
    """

    def __init__(self, connection: pq.abc.PGconn, dialect: Dialect, *, writes: bool) -> None:
        super().__init__(dialect, writes=writes)
        self._connection = connection
        self._is_set_up = False

    def execute(self, statement: str, **values: object) -> None:
        if not self._is_set_up:
            self._is_set_up = True
            if self.writes:
                self.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            self.execute(_SETTINGS, timeout=round(TIMEOUT * 1000))
        sql, names = self.dialect.translate(statement)
        given = [values[name] for name in names]
        self._connection.send_query_params(
            sql.encode(),
            [value if isinstance(value, bytes) else str(value).encode() for value in given],
            param_formats=[isinstance(value, bytes) for value in given],  # 1 is binary.
            result_format=pq.Format.BINARY,
        )

    def column(self, statement: str, **values: object) -> list[Any]:
        self.execute(statement, **values)
        result = self._exchange()
        self._is_set_up = self.writes  # Otherwise the exchange was a transaction of its own.
        return [result.get_value(row, 0) for row in range(result.ntuples)]

    def lock(self, key: str, *, shared: bool = False) -> None:
        name = f"{self.dialect.words['turns']} {key}"
        number = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], signed=True)
        self.execute(f"SELECT pg_advisory_xact_lock{'_shared' * shared}(:key)", key=number)

    def lock_rows(self, source: str, **values: object) -> None:
        if self.writes:
            self.execute(f"SELECT FROM {source} {{lock_in_order}}", **values)

    def finish(self) -> None:
        if self._is_set_up:
            self.column("COMMIT")

    def _exchange(self) -> pq.abc.PGresult:
        """Send what is waiting, and return the last statement's result."""
        connection = self._connection
        results: list[pq.abc.PGresult] = []
        connection.pipeline_sync()
        while connection.flush():
            self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE)
        while True:
            while connection.is_busy():
                self._wait(selectors.EVENT_READ)
            if (result := connection.get_result()) is None:
                continue
            if result.status == pq.ExecStatus.PIPELINE_SYNC:
                return results[-1]
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise errors.error_from_result(result)
            results.append(result)

    def _wait(self, events: int) -> None:
        if not is_ready(self._connection, events, TIMEOUT + 1):
            raise OperationalError("no reply came in time")
        self._connection.consume_input()


def is_ready(connection: pq.abc.PGconn, events: int, timeout: float) -> bool:
    with _Selector() as selector:
        selector.register(connection.socket, events)
        return bool(selector.select(timeout))
