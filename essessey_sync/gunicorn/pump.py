"""The one thread that looks after every taken-over connection."""

import logging
import math
import selectors
import time
import weakref
from collections import deque
from contextlib import suppress
from heapq import heappop, heappush

from essessey_sync.core.protocols import Encoder
from essessey_sync.core.rounds import Waker
from essessey_sync.core.threads import start_thread
from essessey_sync.gunicorn.audience import Audience
from essessey_sync.gunicorn.pacer import Pacer
from essessey_sync.gunicorn.reader_socket import BEHIND, DONE, LIVE, ReaderSocket
from essessey_sync.hub.turn_log import TurnLog

logger = logging.getLogger(__name__)

_MAX_CHECK_SECONDS = 1.0
# For the client to close first. If we closed while it was still sending, it would get a reset.
_CLOSE_WAIT_SECONDS = 2.0
_FAILURE_PAUSE_SECONDS = 0.1
_TIMER_SECONDS = 0.05  # Timers that fall this close together share one wake-up.


class Pump:
    """Handles backlogs, heartbeats, pings and disconnects, and is alone in closing the sockets.

    The worker makes it after the fork. Its thread lasts as long as the process, and runs no
    user code.
    """

    def __init__(self) -> None:
        self._held: set[ReaderSocket] = set()
        self._changes: deque[ReaderSocket] = deque()  # New, or no longer live.
        self._selector = selectors.DefaultSelector()
        self._waker = Waker()
        self._selector.register(self._waker, selectors.EVENT_READ)
        self._pacer = Pacer(self._waker.wake)
        # The thread's own:
        self._audiences: dict[tuple[TurnLog, Encoder], Audience] = {}
        self._joined: dict[ReaderSocket, int] = {}  # With the events that each is registered for.
        self._waiting: set[ReaderSocket] = set()  # Those that are not live.
        self._timers: dict[int, list[weakref.ref[ReaderSocket]]] = {}  # By slot of time.
        self._timer_slots: list[int] = []  # A heap.
        self._check_interval = _MAX_CHECK_SECONDS
        start_thread("pump", self._loop)

    @property
    def size(self) -> int:
        return len(self._held)

    def add(self, connection: ReaderSocket) -> None:
        """Serve the connection from now on, and close it and its cursor at the end.

        It waits for no audience, since a write to a large one would hold up the request threads.
        """
        connection.cursor.taken_over = True
        self._held.add(connection)
        connection.begin()
        self._changed(connection)
        connection.log.note_read()

    def _changed(self, connection: ReaderSocket) -> None:
        self._changes.append(connection)
        self._waker.wake()

    def _loop(self) -> None:
        checked_at = wait = 0.0
        while True:
            try:
                for key, events in self._selector.select(wait):
                    if key.data is None:
                        self._waker.reset()
                    else:
                        self._on_ready(key.data, events)
                next_round = self._pacer.run_round()
                for _ in range(len(self._changes)):
                    self._update(self._changes.popleft())
                if (now := time.monotonic()) >= checked_at + self._check_interval:
                    checked_at = now
                    self._keep_time(now)
                next_tick = self._run_timers(now)
                wait = next_round or min(checked_at + self._check_interval, next_tick) - now
            except Exception:
                logger.exception("The pump failed, and goes on.")
                time.sleep(_FAILURE_PAUSE_SECONDS)
                wait = 0

    def _on_ready(self, connection: ReaderSocket, events: int) -> None:
        audience = self._audiences[_audience_key(connection)]
        if events & selectors.EVENT_READ and not audience.read(connection):
            self._close(connection)
        elif events & selectors.EVENT_WRITE:
            self._resume(connection)
        else:
            self._update(connection)

    def _resume(self, connection: ReaderSocket) -> None:
        self._audiences[_audience_key(connection)].resume(connection)
        self._update(connection)

    def _update(self, connection: ReaderSocket) -> None:
        """Act on the connection's state. If another thread changes it, this is called again."""
        if connection not in self._held:
            return
        if connection not in self._joined:
            self._join(connection)
        state = connection.state
        if state is LIVE:
            self._waiting.discard(connection)
        else:
            self._waiting.add(connection)
        if state is DONE:
            connection.hang_up()
        try:
            self._listen(connection, for_room=state is BEHIND)
        except OSError:
            logger.exception("A stream of turn %s cannot be watched.", connection.log.turn_id)
            self._close(connection)

    def _join(self, connection: ReaderSocket) -> None:
        self._check_interval = min(
            self._check_interval, connection.heartbeat / 2, connection.stall_timeout / 2
        )
        if _audience_key(connection) not in self._audiences:
            audience = Audience(connection.log, connection.heartbeat, self._pacer, self._changed)
            self._audiences[_audience_key(connection)] = audience
        self._joined[connection] = 0
        self._audiences[_audience_key(connection)].add(connection)
        self._set_timer(connection)

    def _set_timer(self, connection: ReaderSocket) -> None:
        if (due := connection.due) < math.inf:
            slot = math.ceil(due / _TIMER_SECONDS)
            if slot not in self._timers:
                heappush(self._timer_slots, slot)
            self._timers.setdefault(slot, []).append(weakref.ref(connection))

    def _run_timers(self, now: float) -> float:
        """Returns when the next one is due."""
        while self._timer_slots:
            if (due := self._timer_slots[0] * _TIMER_SECONDS) >= now:
                return due
            for reference in self._timers.pop(heappop(self._timer_slots)):
                if (connection := reference()) is not None and connection in self._joined:
                    self._audiences[_audience_key(connection)].tick(connection, now)
                    self._set_timer(connection)
                    self._update(connection)
        return math.inf

    def _listen(self, connection: ReaderSocket, *, for_room: bool) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if for_room else 0)
        if not self._joined[connection]:
            self._selector.register(connection.socket, events, connection)
        elif self._joined[connection] != events:
            self._selector.modify(connection.socket, events, connection)
        self._joined[connection] = events

    def _keep_time(self, now: float) -> None:
        for audience in self._audiences.values():
            audience.beat(now)
        for connection in list(self._waiting):
            if connection.state is BEHIND:
                # The selector tells of room only once there is plenty, long after a slow reader
                # has taken some bytes.
                self._resume(connection)
            behind = connection.state is BEHIND
            patience = connection.stall_timeout if behind else _CLOSE_WAIT_SECONDS
            if connection in self._waiting and now - connection.waiting_since > patience:
                self._close(connection)

    def _close(self, connection: ReaderSocket) -> None:
        audience = self._audiences[_audience_key(connection)]
        audience.remove(connection)
        if not audience.connections:
            del self._audiences[_audience_key(connection)]
        del self._joined[connection]
        self._waiting.discard(connection)
        with suppress(KeyError):  # The selector refused it.
            self._selector.unregister(connection.socket)
        connection.close()
        self._held.remove(connection)


def _audience_key(connection: ReaderSocket) -> tuple[TurnLog, Encoder]:
    return connection.log, connection.encode
