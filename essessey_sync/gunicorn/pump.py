"""The one thread that looks after every taken-over connection."""

import logging
import os
import selectors
import threading
from collections import deque
from contextlib import suppress
from time import monotonic

from essessey_sync.core.protocols import Encoding
from essessey_sync.gunicorn.audience import Audience, Connection
from essessey_sync.gunicorn.pacer import Pacer
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.log import Rendering, TurnLog
from essessey_sync.hub.run import start_thread

logger = logging.getLogger(__name__)

_MAX_RECEIVED_BYTES = 16 * 1024 * 1024  # Of a request body that the view did not read.
_MAX_TICK_SECONDS = 1.0


class Pump:
    """Handles backlogs, heartbeats and disconnects, and is alone in closing the descriptors.

    The worker makes it after the fork. Its thread lasts as long as the process, and runs no
    user code.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the two below.
        self._audiences: dict[Rendering, tuple[Audience, int]] = {}  # Each with its size.
        self.size = 0
        self._tick = _MAX_TICK_SECONDS
        self._changes: deque[Connection] = deque()
        self._woken = False
        self._pacer = Pacer(self._wake)
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        # The thread's own:
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        self._open: dict[Connection, int] = {}  # With the events that each is registered for.
        self._blocked: set[Connection] = set()
        start_thread("pump", self._loop)

    def add(self, fd: int, chunked: bool, cursor: Cursor, log: TurnLog, encoding: Encoding) -> None:
        """Serve `cursor` on `fd` from now on, and close both at the end."""
        settings, rendering = cursor.settings, log.rendering(encoding)
        cursor.taken_over = True
        with self._lock:
            audience, size = self._audiences.get(rendering) or (
                Audience(log, rendering, settings.heartbeat, self._pacer, self._changed),
                0,
            )
            self._audiences[rendering] = audience, size + 1
            self.size += 1
            self._tick = min(self._tick, settings.heartbeat / 2, settings.stall_timeout / 2)
        connection = Connection(fd, chunked, cursor, audience)
        audience.add(connection)
        self._changed(connection)
        if (on_first_read := log.on_first_read) is not None:
            on_first_read()

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            with suppress(BlockingIOError):
                os.write(self._wake_writer, b"!")

    def _changed(self, connection: Connection) -> None:
        self._changes.append(connection)
        self._wake()

    def _loop(self) -> None:
        next_tick = 0.0
        wait: float | None = None
        while True:
            try:
                for key, events in self._selector.select(wait or self._tick):
                    if key.data is None:
                        os.read(self._wake_reader, 4096)
                    else:
                        self._on_ready(key.data, events)
                self._woken = False
                wait = self._pacer.run_round()
                for _ in range(len(self._changes)):
                    self._update(self._changes.popleft())
                if (now := monotonic()) >= next_tick:
                    next_tick = now + self._tick
                    self._keep_time(now)
            except Exception:
                logger.exception("The pump failed, and goes on.")

    def _on_ready(self, connection: Connection, events: int) -> None:
        if events & selectors.EVENT_READ and not _drain(connection):
            self._close(connection)
        elif events & selectors.EVENT_WRITE and not connection.done:
            connection.audience.resume(connection)
            self._update(connection)

    def _update(self, connection: Connection) -> None:
        """Make the selector agree with the connection's state."""
        if connection.fd < 0:
            return
        if connection.done:
            _drain(connection)  # Closing with unread bytes would reset the connection.
            self._close(connection)
            return
        events = selectors.EVENT_READ
        self._blocked.discard(connection)
        if connection.blocked_at is not None:
            events |= selectors.EVENT_WRITE
            self._blocked.add(connection)
        if connection not in self._open:
            self._selector.register(connection.fd, events, connection)
        elif self._open[connection] != events:
            self._selector.modify(connection.fd, events, connection)
        self._open[connection] = events

    def _keep_time(self, now: float) -> None:
        for audience, _ in self._audiences.copy().values():
            audience.beat(now)
        for connection in list(self._blocked):
            if now - (connection.blocked_at or now) > connection.cursor.settings.stall_timeout:
                self._close(connection)

    def _close(self, connection: Connection) -> None:
        audience = connection.audience
        audience.remove(connection)  # After this, no other thread writes to the descriptor.
        self._blocked.discard(connection)
        if self._open.pop(connection, None) is not None:
            self._selector.unregister(connection.fd)
        fd, connection.fd = connection.fd, -1
        connection.cursor.close()
        with suppress(OSError):
            os.close(fd)
        with self._lock:
            self.size -= 1
            _, size = self._audiences.pop(audience.rendering)
            if size > 1:
                self._audiences[audience.rendering] = audience, size - 1


def _drain(connection: Connection) -> bool:
    """Discard what the client sent. Returns False if it has left, or sends without end."""
    try:
        count = len(os.read(connection.fd, 256 * 1024))
    except BlockingIOError:
        return True
    except OSError:
        return False
    connection.received += count
    return count > 0 and connection.received <= _MAX_RECEIVED_BYTES
