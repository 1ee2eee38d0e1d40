"""Streams of events in Redis."""

from functools import partial
from typing import TYPE_CHECKING

from essessey_sync.core.event import Event
from essessey_sync.core.process import PerProcess
from essessey_sync.stores.base import DEFAULT_CAPACITY, DEFAULT_TTL, EventStore, key_for
from essessey_sync.stores.redis.server import Server, milliseconds
from essessey_sync.stores.redis.turns import RedisTurns
from essessey_sync.stores.turns import pack_events, unpack_events

if TYPE_CHECKING:
    from redis import Redis


class RedisEventStore(EventStore):
    """A store on Redis 7 or later, or Valkey. `client` is a URL or the application's own client.

    Apps that share a server each take a `prefix`, here or as `?prefix=` in the URL.
    """

    def __init__(
        self,
        client: "str | Redis",
        capacity: int = DEFAULT_CAPACITY,
        *,
        ttl: float = DEFAULT_TTL,
        prefix: str | None = None,
    ) -> None:
        super().__init__(capacity, ttl)
        self._server = Server(client, prefix)
        self._turn_store = PerProcess(partial(RedisTurns, self._server))

    def append(self, stream_id: object, event: Event) -> None:
        entry = key_for(str(stream_id)), event.id or "", pack_events([event])
        self._server.run("append", *entry, self.capacity, milliseconds(self.ttl), repeatable=False)

    def since(self, stream_id: object, last_event_id: str | None) -> tuple[list[Event], bool]:
        found = self._server.run("since", key_for(str(stream_id)), last_event_id or "")
        if found == 0:
            return [], False
        return [event for packed in found for event in unpack_events(packed)], True

    def clear(self, stream_id: object) -> None:
        self._server.run("clear", key_for(str(stream_id)))

    def close(self) -> None:
        self._server.close()
