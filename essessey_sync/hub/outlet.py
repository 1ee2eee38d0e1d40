"""Where the publisher of a hub's turn sends its events: the log, and then the user's sinks."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import Sink
from essessey_sync.errors import TurnTooLarge
from essessey_sync.hub import failures
from essessey_sync.hub.turn_log import TurnLog

logger = logging.getLogger(__name__)


class Outlet:
    """The publisher's sink. The publisher's lock guards it."""

    __slots__ = ("_log", "_max_bytes", "_room", "withheld")

    def __init__(self, log: TurnLog, max_bytes: int) -> None:
        self.withheld: list[Event] | None = None  # Once it is a list, it takes the last events.
        self._log = log
        self._max_bytes = max_bytes
        self._room = max_bytes - sum(len(event.data) for event in log.events)

    def emit(self, event: Event) -> None:
        if self.withheld is not None:
            self.withheld.append(event)
            return
        self._room -= len(event.data)
        if self._room < 0:
            raise TurnTooLarge(f"The answer is over the limit of {self._max_bytes} bytes.")
        self._log.append(event)


class SinkFeed:
    """The lock of a publisher that has the user's sinks.

    A thread that has published under it feeds the sinks just after it lets go. So a slow sink slows
    the producer, and yet a blocked one cannot keep another thread from ending the turn.
    """

    def __init__(self, log: TurnLog, sinks: Sequence[Sink]) -> None:
        self._log = log
        self._lock = threading.RLock()  # The publisher's. It also guards the two below.
        self._depth = 0
        self._length_before = 0
        self._is_open: bool | None = None  # None until the producer starts, and False at its end.
        self._feeding = threading.Lock()  # Guards the two below, and is held around the sinks.
        self._sinks = list(sinks)
        self._position = 0

    def __enter__(self) -> None:
        self._lock.acquire()
        if not self._depth:
            self._length_before = self._log.published
        self._depth += 1

    def __exit__(self, *exc_info: object) -> None:
        self._depth -= 1
        has_published = not self._depth and self._log.published > self._length_before
        self._lock.release()
        if has_published and self._is_open:
            self.feed()

    def open(self) -> None:
        """Start feeding, on the producer's thread."""
        if self._is_open is None:
            self._is_open = True
            self.feed()

    def close(self) -> None:
        """Leave the rest to an explicit `feed`, so that publishing no longer waits for a sink."""
        self._is_open = False

    def feed(self, last_events: Sequence[Event] = ()) -> None:
        with self._feeding:
            for event in self._log.events[self._position : self._log.published]:
                self._position += 1
                self._tell(event)
            for event in last_events:
                self._tell(event)

    def _tell(self, event: Event) -> None:
        for sink in self._sinks:
            try:
                sink.emit(event)
            except Exception:
                logger.exception("A sink of turn %s failed, and gets no more.", self._log.turn_id)
                self._sinks = [other for other in self._sinks if other is not sink]
                with suppress(Exception):  # Or whoever reads the sink would wait for an ending.
                    sink.emit(failures.unstored_event(self._log.turn_id, failures.SINK_DROPPED))
