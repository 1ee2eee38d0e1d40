"""This process's few connections to Postgres, and the making of the tables."""

import re
import selectors
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from essessey_sync.core.process import PerProcess
from essessey_sync.errors import ConfigurationError, StoreUnavailable
from essessey_sync.stores.base import FORMAT_VERSION, unsupported_format
from essessey_sync.stores.postgres.session import (
    TABLES,
    TIMEOUT,
    PostgresSession,
    dialect_for,
    is_ready,
)

MAX_CONNECTIONS = 4

_DEFAULTS: dict[str, Any] = {
    "connect_timeout": round(TIMEOUT),
    "fallback_application_name": "essessey",
}
_PREFIX_OPTION = re.compile(r"(?<=[?&])prefix=([^&]*)&?")


class _Pool:
    def __init__(self) -> None:
        self.permits = threading.BoundedSemaphore(MAX_CONNECTIONS)
        self.idle: deque[psycopg.Connection[Any]] = deque()


class Database:
    """A forked child opens connections of its own, and leaves its parent's alone."""

    def __init__(self, url: str, prefix: str | None, keywords: Mapping[str, Any]) -> None:
        option = _PREFIX_OPTION.search(url)
        prefix = prefix or (option[1] if option else "essessey")
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", prefix):
            raise ConfigurationError(
                "A Postgres store's prefix is a letter and up to 31 more letters, digits or "
                "underscores, all in lower case."
            )
        if not psycopg.Pipeline.is_supported():
            raise ConfigurationError("The Postgres store needs libpq 14 or later.")
        self._settings = _DEFAULTS | _settings(_PREFIX_OPTION.sub("", url), keywords)
        self._dialect = dialect_for(prefix)
        self._pool = PerProcess(_Pool)

    @contextmanager
    def session(self, *, write: bool = False) -> Iterator[PostgresSession]:
        pool, connection = self._pool.get(), None
        if not pool.permits.acquire(timeout=TIMEOUT):
            raise StoreUnavailable("Postgres is too slow: all of the store's connections are busy.")
        try:
            if (connection := _take_idle(pool)) is None:
                connection = psycopg.connect(autocommit=True, **self._settings)
                connection.pgconn.enter_pipeline_mode()
                self._check_tables(connection)
            session = PostgresSession(connection.pgconn, self._dialect, writes=write)
            yield session
            session.finish()
            pool.idle.append(connection)
            connection = None
        except psycopg.errors.InsufficientPrivilege as error:
            raise ConfigurationError(
                f"The Postgres role may not make or use the store's tables ({_cause(error)}). Run "
                "`python -m essessey_sync.stores.postgres URL --grant ROLE` as a role that may."
            ) from None
        except (psycopg.Error, OSError) as error:
            self.close()  # A restart or a failover has spoiled the others too.
            raise StoreUnavailable(f"The Postgres store failed: {_cause(error)}") from None
        finally:
            if connection is not None:
                connection.close()  # Which also rolls its transaction back.
            pool.permits.release()

    def grant(self, role: str) -> None:
        """Let another role use the tables."""
        tables = ", ".join(f"{{{name}}}" for name in TABLES)
        with self.session(write=True) as session:
            # Escapes, because the role's name must not be read as SQL, or as a parameter.
            name = "".join(f"\\+{ord(character):06x}" for character in role)
            session.execute(f'GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO U&"{name}"')

    def close(self) -> None:
        """Close the connections that are not in use."""
        if (pool := self._pool.peek()) is not None:
            with suppress(IndexError):
                while True:
                    pool.idle.pop().close()

    def _check_tables(self, connection: psycopg.Connection[Any]) -> None:
        session = PostgresSession(connection.pgconn, self._dialect, writes=True)
        table = "pg_class WHERE relname = '{format}' AND pg_table_is_visible(oid)"
        if not session.select("1", table):
            session.lock("tables")
            if not session.select("1", table):  # Or another process was first.
                session.create_tables()
                # Chunks are short-lived or already compressed.
                session.execute("ALTER TABLE {chunks} ALTER events SET STORAGE EXTERNAL")
                session.execute("CREATE TABLE {format} (version INTEGER PRIMARY KEY)")
                session.insert("{format}", [[FORMAT_VERSION]])
        [[version]] = session.select("version", "{format}")
        session.finish()
        if version != FORMAT_VERSION:
            raise unsupported_format(version)


def _settings(url: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return libpq's keywords. Its own complaints are not passed on: they may quote a password."""
    try:
        settings = conninfo_to_dict(url.rstrip("?&"))
    except (psycopg.Error, UnicodeError):
        settings = None
    # An unescaped @ or / in a password moves the rest of it into these.
    if settings is None or re.search(
        "@", f"{settings.get('host')}{settings.get('port')}{settings.get('dbname')}"
    ):
        raise ConfigurationError(
            "The Postgres URL is not valid. Its options must be libpq's or `prefix`, and any "
            "@, / or % in its password must be percent-encoded."
        )
    for name, value in keywords.items():
        try:
            settings |= conninfo_to_dict(make_conninfo(**{name: value}))
        except (psycopg.Error, UnicodeError):
            raise ConfigurationError(
                f"{name} is not a valid Postgres connection keyword."
            ) from None
    return settings


def _take_idle(pool: _Pool) -> psycopg.Connection[Any] | None:
    """Return a connection that the server has not closed, or None."""
    with suppress(IndexError):
        while True:
            connection = pool.idle.pop()
            if not is_ready(connection.pgconn, selectors.EVENT_READ, 0):
                return connection
            connection.close()
    return None


def _cause(error: Exception) -> str:
    """Say what went wrong without the details, which may quote a user's text."""
    primary = error.diag.message_primary if isinstance(error, psycopg.Error) else None
    return primary or " ".join(str(error).split())
