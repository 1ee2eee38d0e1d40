"""`django://<alias>`: the Postgres store, at the address of one of the project's databases."""

import functools
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl

from django.db import DEFAULT_DB_ALIAS, connections
from django.dispatch import Signal

from essessey_sync.errors import ConfigurationError
from essessey_sync.stores import PostgresEventStore

SCHEME = "django://"

database_changing = Signal()
"""A test runner is about to switch databases, or to drop one, which an open store would block."""

_ADDRESS = {
    "NAME": "dbname",
    "USER": "user",
    "PASSWORD": "password",
    "HOST": "host",
    "PORT": "port",
}
# The options that Django and psycopg take for themselves. The rest are libpq's.
_NOT_FOR_LIBPQ = {
    *("pool", "isolation_level", "assume_role", "server_side_binding"),
    *("cursor_factory", "prepare_threshold", "context"),
}


def store_for(url: str) -> PostgresEventStore:
    """Under a test runner, the settings have the test database's name."""
    alias, _, query = url.removeprefix(SCHEME).partition("?")
    alias, options = alias or DEFAULT_DB_ALIAS, dict(parse_qsl(query, keep_blank_values=True))
    prefix = options.pop("prefix", None)
    if options or alias not in connections:
        raise ConfigurationError(
            "A django:// store is django://<alias>, with ?prefix= as its only option. "
            f"The aliases in DATABASES are: {', '.join(connections)}."
        )
    db = connections[alias]
    if db.vendor != "postgresql":
        raise ConfigurationError(
            f"django://{alias} needs Postgres, and that database is {db.display_name}. "
            "Use a store of its own, such as sqlite:///turns.db or redis://."
        )
    creation: Any = type(db.creation)
    _announce_changes(creation)
    given = db.settings_dict
    keywords = {name: v for name, v in given["OPTIONS"].items() if name not in _NOT_FOR_LIBPQ}
    keywords |= {keyword: given[name] for name, keyword in _ADDRESS.items() if given[name]}
    return PostgresEventStore(prefix=prefix, **keywords)


@functools.cache
def _announce_changes(creation: Any) -> None:
    """Django has no signal for the coming and going of a test database."""
    for name in ("create_test_db", "setup_worker_connection", "destroy_test_db"):
        setattr(creation, name, _announced(getattr(creation, name)))


def _announced(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def announced(*args: Any, **kwargs: Any) -> Any:
        database_changing.send(None)
        return method(*args, **kwargs)

    return announced
