"""The taken-over connections that read one turn in one encoding."""

import logging
import os
import threading
from collections.abc import Callable
from time import monotonic

from essessey_sync.errors import CannotResume
from essessey_sync.gunicorn.pacer import Pacer
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.log import Rendering, TurnLog
from essessey_sync.sse.response import HEARTBEAT

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 64 * 1024  # With one more event, the most that a stalled reader holds.
_CHUNKS_PER_TURN = 16  # Then a reader with a long backlog lets the others have a go.


class Connection:
    """A non-blocking socket and its cursor. Its audience's lock guards it."""

    __slots__ = (
        "audience",
        "blocked_at",
        "chunked",
        "cursor",
        "done",
        "ending",
        "fd",
        "received",
        "unsent",
    )

    def __init__(self, fd: int, chunked: bool, cursor: Cursor, audience: "Audience") -> None:
        self.fd = fd
        self.chunked = chunked
        self.cursor = cursor
        self.audience = audience
        self.unsent = b""
        self.blocked_at: float | None = None  # Set while it waits for the socket to have room.
        self.ending = False  # `unsent` holds the response's last bytes.
        self.done = False  # Nothing more will be written.
        self.received = 0


class Audience:
    """Writes each new event to its connections, on the log's writer's thread or the pump's."""

    def __init__(
        self,
        log: TurnLog,
        rendering: Rendering,
        heartbeat: float,
        pacer: Pacer,
        on_change: Callable[[Connection], None],
    ) -> None:
        """`on_change` is told of a connection that has become blocked or done."""
        self.rendering = rendering
        self.events = log.events
        self.delivered = 0  # How many events there were at the last write to all.
        self._log = log
        self._heartbeat = heartbeat
        self._pacer = pacer
        self._on_change = on_change
        self._lock = threading.Lock()  # Guards the two below, and the connections.
        self._connections: dict[Connection, None] = {}
        self._heard_at = monotonic()  # When every connection was last sent some bytes.

    def add(self, connection: Connection) -> None:
        with self._lock:
            if not self._connections:
                self._log.watch(self._on_event)
            self._connections[connection] = None
            self._write(connection, HEARTBEAT)  # Proxies hold the headers until there is a body.

    def remove(self, connection: Connection) -> None:
        with self._lock:
            del self._connections[connection]
            if not self._connections:
                self._log.unwatch(self._on_event)

    def resume(self, connection: Connection) -> None:
        """Go on writing to a socket that has room again."""
        with self._lock:
            connection.blocked_at = None
            self._write(connection)

    def beat(self, now: float) -> None:
        if now - self._heard_at >= self._heartbeat:
            with self._lock:
                self._write_to_all(HEARTBEAT, watch=False)

    def deliver(self, *, watch: bool) -> None:
        with self._lock:
            self._write_to_all(watch=watch)

    def _on_event(self) -> None:
        if monotonic() < self._pacer.busy_until or not self._lock.acquire(False):
            self._pacer.defer(self)
            return
        try:
            self._write_to_all(watch=True)
        finally:
            self._lock.release()

    def _write_to_all(self, filler: bytes = b"", *, watch: bool) -> None:
        if watch and self._connections:
            self._log.watch(self._on_event)
        self.delivered = len(self.events)
        heard = False
        for connection in self._connections:
            if connection.blocked_at is None and not connection.done:
                heard |= self._write(connection, filler)
        now = monotonic()
        self._pacer.wrote(now)
        if heard or filler:
            self._heard_at = now

    def _write(self, connection: Connection, filler: bytes = b"") -> bool:
        """Send what is ready, or else `filler`. Returns whether there was anything to send."""
        cursor = connection.cursor
        data = b""
        try:
            for _ in range(_CHUNKS_PER_TURN):
                data = connection.unsent
                if not data:
                    data = cursor.take_ready(self.rendering, _CHUNK_BYTES) or filler
                    is_last = cursor.log is None
                    if connection.chunked:
                        data = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
                        if is_last:
                            data += b"0\r\n\r\n"
                    connection.ending = is_last
                connection.unsent = data
                if data and (unsent := data[os.write(connection.fd, data) :]):
                    connection.unsent = unsent
                    break
                connection.unsent = filler = b""
                if connection.ending:
                    connection.done = True
                    break
                if cursor.log is not None and cursor.position >= len(self.events):
                    return bool(data)
        except BlockingIOError:
            pass
        except Exception as error:
            if not isinstance(error, OSError | CannotResume):
                logger.exception("A stream of turn %s failed.", self._log.turn_id)
            connection.done = True
        if not connection.done:
            connection.blocked_at = monotonic()
        self._on_change(connection)
        return bool(data)
