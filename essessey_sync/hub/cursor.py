"""A reader's place in a turn. Replay and live delivery are the same read."""

import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import BATCH_LIMIT, Encoder, WaitingSource
from essessey_sync.errors import CannotResume
from essessey_sync.hub.settings import Settings
from essessey_sync.hub.turn_log import TurnLog

_CHUNK_BYTES = 1024 * 1024


class Cursor(WaitingSource):
    """The source that `turn.events()` returns. It closes itself after the terminal event.

    One thread reads it, and any may close it. A server that must not block uses `take_ready`.
    """

    __slots__ = (
        "__weakref__",
        "_on_close",
        "_wake",
        "log",
        "position",
        "resumable",
        "settings",
        "taken_over",
    )

    def __init__(
        self,
        log: TurnLog | None,
        position: int,
        settings: Settings,
        on_close: Callable[["Cursor", TurnLog], None],
    ) -> None:
        self.log = log  # None once closed. A log lives only as long as something needs it.
        self.position = position  # How many events the reader has had.
        self.settings = settings
        self.resumable = False  # Its client will reconnect if it is let go.
        self.taken_over = False
        self._on_close = on_close
        self._wake: Callable[[], None] | None = None

    def get_batch(self, timeout: float | None = None, limit: int = BATCH_LIMIT) -> list[Event]:
        log = self._wait(timeout)
        if log is None:
            return []
        batch = log.events[self.position : self.position + limit]
        self.position += len(batch)
        if self.position == log.total:
            self.close()
        return batch

    def encoded(self, encode: Encoder) -> Callable[[float | None], bytes | None]:
        def read(timeout: float | None) -> bytes | None:
            log = self._wait(timeout)
            return None if log is None else self.take_ready(encode, _CHUNK_BYTES)

        return read

    def take_ready(self, encode: Encoder, max_bytes: int) -> bytes:
        """Return about `max_bytes` at most of what is ready, which may be nothing."""
        log = self.log
        if log is None or (log.events.length <= self.position and not self.has_news()):
            return b""
        data, self.position = log.frames(encode, self.position, log.events.length, max_bytes)
        if self.position == log.total:
            self.close()
        return data

    def has_news(self) -> bool:
        """Whether there is an event to read. If there never will be, the cursor closes."""
        log = self.log
        if log is None:
            return False
        length = log.events.length
        if length > self.position:
            return True
        if length < log.total:
            return False
        # The reader came with an id that this process had not seen yet, and the turn has ended.
        if log.cut_short:
            self.position = length - 1
            return True
        self.close()
        if self.position > length:
            raise CannotResume("The turn has no event with that id.")
        return False

    def close(self) -> None:
        log, self.log = self.log, None
        if log is not None:
            self._on_close(self, log)
        if (wake := self._wake) is not None:
            wake()

    def _wait(self, timeout: float | None) -> TurnLog | None:
        """Return the log once it has an event to read, or None at the end."""
        log = self.log
        if log is None:
            return None
        log.note_read()
        if log.events.length > self.position:
            return log
        deadline = None if timeout is None else time.monotonic() + timeout
        signals: SimpleQueue[None] = SimpleQueue()
        self._wake = wake = lambda: signals.put(None)
        try:
            while True:
                log.watch(wake)
                if self.has_news() or self.log is None:
                    return self.log
                signals.get(timeout=deadline and max(0, deadline - time.monotonic()))
        except Empty:
            raise TimeoutError(f"No event came within {timeout} s.") from None
        finally:
            self._wake = None
            log.unwatch(wake)
