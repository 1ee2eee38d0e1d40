"""What every store offers to applications."""

import hashlib
import json
import threading
from abc import abstractmethod

from essessey_sync.core.event import Event
from essessey_sync.core.process import PerProcess
from essessey_sync.core.protocols import Closing, Sink
from essessey_sync.errors import ConfigurationError, SinkClosed, UnsupportedFormat
from essessey_sync.stores.turns import TurnStore

FORMAT_VERSION = 1
DEFAULT_CAPACITY = 100_000
DEFAULT_TTL = 3600.0


class EventStore(Closing):
    """Keeps each stream's last `capacity` events, until `ttl` seconds after its last append.

    A hub keeps its turns apart from those, whole, under its own limits.
    """

    _turn_store: PerProcess[TurnStore]

    def __init__(self, capacity: int = DEFAULT_CAPACITY, ttl: float = DEFAULT_TTL) -> None:
        if capacity < 1 or ttl <= 0:
            raise ConfigurationError("A store's capacity and ttl must be above zero.")
        self.capacity = capacity
        self.ttl = ttl

    @property
    def _turns(self) -> TurnStore:
        return self._turn_store.get()

    @abstractmethod
    def append(self, stream_id: object, event: Event) -> None: ...

    @abstractmethod
    def since(self, stream_id: object, last_event_id: str | None) -> tuple[list[Event], bool]:
        """Return the events after an id, or from the start for None, and whether it is retained.

        If it is not, there are no events. An id that was used twice means its later use.
        """

    @abstractmethod
    def clear(self, stream_id: object) -> None: ...

    def sink_for(self, stream_id: object) -> Sink:
        """Return a sink that appends. After a failure it refuses the rest, to leave no hole."""
        return _StreamSink(self, stream_id)

    def close(self) -> None:
        """Close connections. They open again if the store is used."""


class _StreamSink:
    def __init__(self, store: EventStore, stream_id: object) -> None:
        self._store = store
        self._stream_id = stream_id
        self._lock = threading.Lock()  # Lets no append pass one that is failing.
        self._failure: Exception | None = None

    def emit(self, event: Event) -> None:
        with self._lock:
            if self._failure is not None:
                raise SinkClosed("An earlier append to this stream failed.") from self._failure
            try:
                self._store.append(self._stream_id, event)
            except Exception as failure:
                self._failure = failure
                raise


def key_for(*names: str | None) -> str:
    """Return a key of fixed length and alphabet that no other names give."""
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()


def unsupported_format(found: object) -> UnsupportedFormat:
    return UnsupportedFormat(
        f"The store is in format {found}, and this release reads format {FORMAT_VERSION}. "
        "Upgrade essessey_sync."
    )
