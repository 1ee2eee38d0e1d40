"""Where events are retained. Each store is an `EventStore`, and can also carry a hub."""

from essessey_sync.errors import ConfigurationError
from essessey_sync.stores.base import EventStore
from essessey_sync.stores.memory.store import InMemoryEventStore
from essessey_sync.stores.postgres.store import PostgresEventStore
from essessey_sync.stores.redis.store import RedisEventStore
from essessey_sync.stores.sqlite.store import SQLiteEventStore

__all__ = [
    "EventStore",
    "InMemoryEventStore",
    "PostgresEventStore",
    "RedisEventStore",
    "SQLiteEventStore",
    "from_url",
]


def from_url(url: str) -> EventStore:
    """Return the store that `url` names. Nothing is opened until it is used."""
    scheme, separator, rest = url.strip().partition("://")
    match scheme.lower() if separator else None:
        case "memory":
            return InMemoryEventStore()
        case "sqlite" if rest.startswith("/"):
            return SQLiteEventStore(rest[1:])
        case "postgresql" | "postgres":
            return PostgresEventStore(f"postgresql://{rest}")
        case "redis" | "rediss" | "unix":
            return RedisEventStore(f"{scheme.lower()}://{rest}")
        case "django":
            raise ConfigurationError("Only a DjangoHub can use a django:// store.")
    raise ConfigurationError(  # The rest of the URL may hold a password.
        "A store URL is memory://, sqlite:///relative/path, sqlite:////absolute/path, "
        "postgresql://host/database, redis://host or rediss://host. "
        f"This one {f'starts with {scheme}://' if separator else 'has no ://'}."
    )
