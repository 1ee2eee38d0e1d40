"""The messages that wait for the connection's thread, bounded in bytes."""

import threading
from collections.abc import Callable

from essessey_sync.errors import TransportError
from essessey_sync.nats.envelope import Headers

Message = tuple[str, bytes, Headers | None, int]
"""The subject, the payload, the headers, and the size that the server's limit applies to."""

_OVERHEAD = 400  # About what a message's Python objects take, so that tiny ones count too.


class Backlog:
    """Any thread adds. One thread takes all there is, so a burst costs it a single wake-up."""

    def __init__(self, max_bytes: int, timeout: float, wake: Callable[[], None]) -> None:
        self._max_bytes = max_bytes
        self._timeout = timeout
        self._wake = wake
        self._lock = threading.Lock()  # Guards everything below.
        self._has_room = threading.Condition(self._lock)
        self._messages: list[Message] = []
        self._bytes = 0  # Including what was taken and is not yet released.
        self._taken_bytes = 0
        self._moving = True
        self._closed = False
        self.added = 0

    def add(self, message: Message) -> None:
        """When it is full, wait for room, unless the server is away and so none will come."""
        with self._lock:
            if self._bytes >= self._max_bytes or self._closed:
                self._wait_for_room()
            self._messages.append(message)
            self._bytes += message[3] + _OVERHEAD
            self.added += 1
            first = len(self._messages) == 1
        if first:
            self._wake()

    def _wait_for_room(self) -> None:
        self._has_room.wait_for(
            lambda: self._bytes < self._max_bytes or not self._moving or self._closed, self._timeout
        )
        if self._closed:
            raise TransportError("The NATS connection is closed.")
        if self._bytes >= self._max_bytes:
            self._moving = False  # One wait is enough: later calls fail at once.
            raise TransportError(
                f"NATS takes no messages, and {self._max_bytes} bytes (max_pending_bytes) "
                "already wait for it."
            )

    def take(self) -> list[Message]:
        with self._lock:
            messages, self._messages = self._messages, []
            self._taken_bytes = self._bytes
            return messages

    def release(self) -> None:
        """Free the room of the messages last taken."""
        with self._lock:
            self._bytes -= self._taken_bytes
            self._taken_bytes = 0
            self._moving = True
            self._has_room.notify_all()

    def set_moving(self, moving: bool) -> None:
        with self._lock:
            self._moving = moving
            self._has_room.notify_all()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._has_room.notify_all()
