"""What sinks and sources promise."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, Self, runtime_checkable

from essessey_sync.core.event import Event

Encoder = Callable[[Event], bytes]
"""Makes an event's frame. It keeps no state, since readers ask for any events, in any order."""

BATCH_LIMIT = 4096


@runtime_checkable
class Sink(Protocol):
    """Takes events. Every sink in this package is thread-safe."""

    def emit(self, event: Event, /) -> None: ...


@runtime_checkable
class Source(Protocol):
    """A blocking iterator of events."""

    def __iter__(self) -> Iterator[Event]: ...

    def __next__(self) -> Event: ...

    def close(self) -> None: ...


class Closing(ABC):
    """Makes a class with `close()` a context manager."""

    __slots__ = ()

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class WaitingSource(Closing):
    """A source that can wait with a timeout, and that `close()` wakes from any thread."""

    __slots__ = ()

    wakes_on_close = True  # Any source may set this, to be closed while another thread reads it.

    @abstractmethod
    def get_batch(self, timeout: float | None = None, limit: int = BATCH_LIMIT) -> list[Event]:
        """Wait for one event, then return all that are ready, or `[]` at the end.

        Raises TimeoutError if none comes within `timeout` seconds.
        """

    def get(self, timeout: float | None = None) -> Event | None:
        """Return the next event, or None at the end. Raises TimeoutError."""
        batch = self.get_batch(timeout, 1)
        return batch[0] if batch else None

    def __iter__(self) -> Iterator[Event]:
        return self

    def __next__(self) -> Event:
        batch = self.get_batch(None, 1)
        if not batch:
            raise StopIteration
        return batch[0]

    def encoded(self, encode: Encoder) -> Callable[[float | None], bytes | None]:
        """Return a function like `get_batch` that gives bytes, and None at the end."""

        def read(timeout: float | None) -> bytes | None:
            batch = self.get_batch(timeout)
            return b"".join(map(encode, batch)) if batch else None

        return read


def pipe(source: Iterable[Event], sink: Sink) -> None:
    """Copy every event of `source` to `sink`. Neither is closed."""
    for event in source:
        sink.emit(event)


def close_if_closable(thing: object) -> None:
    """Close a source or an upstream, which may be a plain iterable."""
    close = getattr(thing, "close", None)
    if close is not None:
        close()
