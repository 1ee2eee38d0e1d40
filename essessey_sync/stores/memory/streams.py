"""Streams of events in this process's memory."""

import threading
import time
from collections import OrderedDict, deque
from itertools import islice

from essessey_sync.core.event import Event
from essessey_sync.stores.base import EventStore, warn_nothing_cleared

_OVERHEAD = 200  # What Python spends on an event beside its payload, roughly.


class _Ring:
    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.positions: dict[str, int] = {}  # By event id: how many events lead up to and past it.
        self.evicted = 0
        self.expires = 0.0

    def evict(self) -> int:
        """Drop the oldest event, and return its size."""
        event = self.events.popleft()
        self.evicted += 1
        if event.id and self.positions[event.id] == self.evicted:
            del self.positions[event.id]
        return _size(event)


class MemoryStreams(EventStore):
    """A ring per stream. Past `max_bytes` in all, the streams that are least active lose events."""

    def __init__(self, capacity: int, ttl: float, max_bytes: int) -> None:
        super().__init__(capacity, ttl)
        self._max_bytes = max_bytes
        self._lock = threading.Lock()  # Guards everything below.
        self._rings: OrderedDict[str, _Ring] = OrderedDict()  # The longest idle comes first.
        # Emptied rings stay in `_rings` until they expire, to remember that their start is gone.
        self._filled: OrderedDict[str, _Ring] = OrderedDict()
        self._bytes = 0

    def append(self, stream_id: object, event: Event) -> None:
        name = str(stream_id)
        with self._lock:
            self._expire()
            ring = self._rings.pop(name, None) or _Ring()
            self._rings[name] = self._filled[name] = ring
            self._filled.move_to_end(name)
            ring.expires = time.monotonic() + self.ttl
            ring.events.append(event)
            self._bytes += _size(event)
            if event.id:
                ring.positions[event.id] = ring.evicted + len(ring.events)
            if len(ring.events) > self.capacity:
                self._bytes -= ring.evict()
            while self._bytes > self._max_bytes:
                idlest = next(iter(self._filled.values()))
                self._bytes -= idlest.evict()
                if not idlest.events:
                    self._filled.popitem(last=False)

    def since(self, stream_id: object, last_event_id: str | None) -> tuple[list[Event], bool]:
        with self._lock:
            self._expire()
            ring = self._rings.get(str(stream_id))
            if ring is None:
                return [], False
            position = ring.positions.get(last_event_id, -1) if last_event_id else 0
            if position < ring.evicted:
                return [], False
            count = ring.evicted + len(ring.events) - position
            return list(islice(reversed(ring.events), count))[::-1], True

    def clear(self, stream_id: object) -> None:
        with self._lock:
            found = str(stream_id) in self._rings
            self._drop(str(stream_id))
        if not found:
            warn_nothing_cleared()

    def _expire(self) -> None:
        now = time.monotonic()
        while self._rings and next(iter(self._rings.values())).expires <= now:
            self._drop(next(iter(self._rings)))

    def _drop(self, name: str) -> None:
        self._rings.pop(name, None)
        if (ring := self._filled.pop(name, None)) is not None:
            self._bytes -= sum(map(_size, ring.events))


def _size(event: Event) -> int:
    return len(event.data) + _OVERHEAD
