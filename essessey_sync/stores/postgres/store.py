"""The store in Postgres."""

from contextlib import AbstractContextManager
from typing import Any

from essessey_sync.core.extras import needs_extra
from essessey_sync.stores.base import DEFAULT_CAPACITY, DEFAULT_TTL
from essessey_sync.stores.sql.session import Session
from essessey_sync.stores.sql.store import SQLStore


class PostgresEventStore(SQLStore):
    """A store in tables of its own. `connection` is libpq's keywords, which override the URL.

    Apps that share a database each take a `prefix`, here or as `?prefix=` in the URL.
    """

    write_interval = 0.015

    # It polls, because NOTIFY would take a lock that the application's commits need too, and
    # LISTEN does not pass through a pooler.
    _busy_poll, _quiet_poll, _poll_per_turn = 0.012, 0.05, 2e-4

    def __init__(
        self,
        url: str = "",
        capacity: int = DEFAULT_CAPACITY,
        *,
        ttl: float = DEFAULT_TTL,
        prefix: str | None = None,
        **connection: Any,
    ) -> None:
        super().__init__(capacity, ttl)
        with needs_extra("postgres"):
            from essessey_sync.stores.postgres.database import Database

        self._database = Database(url, prefix, connection)

    def create_tables(self, *, grant: str | None = None) -> None:
        """Make the tables now, if they are missing, and let the role `grant` use them."""
        with self._session():
            pass  # A new connection makes them.
        if grant:
            self._database.grant(grant)

    def close(self) -> None:
        self._database.close()

    def _session(self, *, write: bool = False) -> AbstractContextManager[Session]:
        return self._database.session(write=write)
