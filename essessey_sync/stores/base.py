"""What every store offers to applications."""

import threading
import warnings
from abc import abstractmethod

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import Closing, Sink
from essessey_sync.errors import ConfigurationError, SinkClosed, UnsupportedFormat

FORMAT_VERSION = 2
DEFAULT_CAPACITY = 100_000
DEFAULT_TTL = 3600.0


class EventStore(Closing):
    """Keeps each stream's last `capacity` events, until `ttl` seconds after its last append.

    A hub keeps its turns apart from those, whole, under its own limits.
    """

    def __init__(self, capacity: int = DEFAULT_CAPACITY, ttl: float = DEFAULT_TTL) -> None:
        if capacity < 1 or ttl <= 0:
            raise ConfigurationError("A store's capacity and ttl must be above zero.")
        self.capacity = capacity
        self.ttl = ttl

    @abstractmethod
    def append(self, stream_id: object, event: Event) -> None: ...

    @abstractmethod
    def since(self, stream_id: object, last_event_id: str | None) -> tuple[list[Event], bool]:
        """Return the events after an id, or from the start for None, and whether it is retained.

        If it is not, there are no events. An id that was used twice means its later use.
        """

    @abstractmethod
    def clear(self, stream_id: object) -> None:
        """Delete a stream, or warn that there is none. For a hub's turns, use `Hub.erase`."""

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


def warn_nothing_cleared() -> None:
    """For `clear` to call when it found no stream: its caller may have meant a hub's turn."""
    warnings.warn(
        "clear() found no such stream, and deleted nothing. It does not reach a hub's turns: "
        "delete those with hub.erase(owner=..., stream_id=...).",
        stacklevel=3,
    )


def unsupported_format(found: object) -> UnsupportedFormat:
    return UnsupportedFormat(
        f"The store is in format {found}, and this release reads format {FORMAT_VERSION}. "
        "Upgrade essessey_sync."
    )
