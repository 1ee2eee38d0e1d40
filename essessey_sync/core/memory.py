"""A round trip with no transport."""

from collections.abc import Iterable
from itertools import islice

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import BATCH_LIMIT, WaitingSource


class InMemorySink:
    """Keeps every event in `.events`."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def emit(self, event: Event) -> None:
        self.events.append(event)


class SliceSource(WaitingSource):
    """Gives a copy of `events`, as they were when it was made."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._remaining = iter(list(events))

    def get_batch(self, timeout: float | None = None, limit: int = BATCH_LIMIT) -> list[Event]:
        return list(islice(self._remaining, limit))

    def __next__(self) -> Event:
        return next(self._remaining)

    def close(self) -> None:
        self._remaining = iter([])
