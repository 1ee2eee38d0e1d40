"""The bridge from a callback or a thread to a reader."""

import threading
from collections import deque

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import BATCH_LIMIT, WaitingSource
from essessey_sync.errors import SinkClosed


class EventQueue(WaitingSource):
    """A sink and a source over a bounded queue. A `maxsize` of 0 is unbounded.

    Either side may close it: the reader still gets what was queued, and `emit` raises
    `SinkClosed`. (`queue.Queue` cannot wake its waiters before Python 3.13.)
    """

    def __init__(self, maxsize: int = 1024) -> None:
        self._maxsize = maxsize if maxsize > 0 else float("inf")
        self._lock = threading.Lock()  # Guards everything below.
        self._readable = threading.Condition(self._lock)
        self._writable = threading.Condition(self._lock)
        self._events: deque[Event] = deque()
        self._closed = False
        self._error: BaseException | None = None

    @property
    def closed(self) -> bool:
        return self._closed

    def emit(self, event: Event) -> None:
        """Queue `event`, waiting while the queue is full."""
        with self._lock:
            while len(self._events) >= self._maxsize and not self._closed:
                self._writable.wait()
            if self._closed:
                raise SinkClosed("The queue is closed.")
            self._put(event)

    def offer(self, event: Event) -> bool:
        """Queue `event` without waiting. Returns False if the queue is full or closed."""
        with self._lock:
            if self._closed or len(self._events) >= self._maxsize:
                return False
            self._put(event)
            return True

    def _put(self, event: Event) -> None:
        if not self._events:  # Otherwise no reader is waiting.
            self._readable.notify_all()
        self._events.append(event)

    def get_batch(self, timeout: float | None = None, limit: int = BATCH_LIMIT) -> list[Event]:
        with self._lock:
            events = self._events
            if not events:
                if not self._readable.wait_for(lambda: events or self._closed, timeout):
                    raise TimeoutError(f"No event came within {timeout} s.")
                if not events and self._error is not None:
                    raise self._error
            if len(events) >= self._maxsize:  # Otherwise no writer is waiting.
                self._writable.notify_all()
            return [events.popleft() for _ in range(min(limit, len(events)))]

    def close(self, error: BaseException | None = None) -> None:
        """Wake both sides. After what was queued, the reader gets `error` if there is one."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._error = error
                self._readable.notify_all()
                self._writable.notify_all()
