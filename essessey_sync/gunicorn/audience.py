"""The taken-over connections that read one turn in one encoding."""

import threading
from collections.abc import Callable
from time import monotonic

from essessey_sync.core.rounds import this_thread
from essessey_sync.gunicorn.pacer import Pacer
from essessey_sync.gunicorn.reader_socket import DONE, LIVE, ReaderSocket
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.sse.response import HEARTBEAT

_MAX_INLINE_WRITES = 32  # More would hold up the log's writer for longer than waking the pump.


class Audience:
    """Writes each new event to its connections, on the log's writer's thread or the pump's.

    The pump alone calls the public methods.
    """

    __slots__ = (
        "_delivered",
        "_heard_at",
        "_heartbeat",
        "_lock",
        "_log",
        "_on_change",
        "_pacer",
        "connections",
    )

    def __init__(
        self,
        log: TurnLog,
        heartbeat: float,
        pacer: Pacer,
        on_change: Callable[[ReaderSocket], None],
    ) -> None:
        """`on_change` is told of a connection that stops being live at a write to all."""
        self._delivered = 0  # How many events there were at the last write to all.
        self._log = log
        self._heartbeat = heartbeat
        self._pacer = pacer
        self._on_change = on_change
        self._lock = threading.Lock()  # Guards the two below, and the connections.
        self.connections: dict[ReaderSocket, None] = {}
        self._heard_at = monotonic()  # When every live connection was last sent some bytes.

    def add(self, connection: ReaderSocket) -> None:
        with self._lock:
            if not self.connections:
                self._log.follow(self._on_event)
            self.connections[connection] = None
        self.resume(connection)

    def remove(self, connection: ReaderSocket) -> None:
        """After this, no other thread writes to the connection."""
        with self._lock:
            del self.connections[connection]
            if not self.connections:
                self._log.unfollow(self._on_event)

    def resume(self, connection: ReaderSocket) -> None:
        """Write to one connection, which may be behind."""
        with self._lock:
            if connection.state is not DONE:
                connection.write(self._log.events.length)

    def read(self, connection: ReaderSocket) -> bool:
        with self._lock:
            return connection.read()

    def tick(self, connection: ReaderSocket, now: float) -> None:
        with self._lock:
            connection.tick(now)

    def beat(self, now: float) -> None:
        if now - self._heard_at >= self._heartbeat:
            with self._lock:
                self._write_to_all(HEARTBEAT)

    def has_undelivered(self) -> bool:
        return self._log.events.length > self._delivered

    def deliver(self, *, watch: bool) -> None:
        with self._lock:
            if watch and self.connections:
                self._log.follow(self._on_event)
            self._write_to_all()
        self._pacer.wrote()

    def _on_event(self) -> None:
        if (after_round := this_thread.after_round) is not None:
            after_round[self._write_here] = None  # The log's writer gathers events itself.
        elif self._pacer.is_busy():
            self._leave_to_pump()
        else:
            self._write_here()
            self._pacer.wrote()

    def _leave_to_pump(self) -> None:
        self._log.unfollow(self._on_event)
        self._pacer.defer(self)

    def _write_here(self) -> None:
        if len(self.connections) > _MAX_INLINE_WRITES or not self._lock.acquire(False):
            self._leave_to_pump()
            return
        try:
            self._write_to_all()
        finally:
            self._lock.release()

    def _write_to_all(self, filler: bytes = b"") -> None:
        self._delivered = length = self._log.events.length
        all_heard = True
        for connection in self.connections:
            if connection.state is LIVE:
                if not connection.write(length, filler):
                    all_heard = False
                if connection.state is not LIVE:
                    self._on_change(connection)
        if all_heard:
            self._heard_at = monotonic()
