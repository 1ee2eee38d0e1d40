"""One turn's events in this process, shared by all its readers."""

import logging
import sys
import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate

from essessey_sync.core.event import Event
from essessey_sync.core.packed_list import PackedList
from essessey_sync.core.protocols import Encoder, Encoding
from essessey_sync.errors import CannotResume
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.parsed import ParsedStream

logger = logging.getLogger(__name__)

_USUAL_FRAME_BYTES = 160
_NOTHING_READ = -1, (b"", 0)
_MAX_REMEMBERED_BYTES = 16 * 1024


class TurnLog:
    """An append-only list that readers index with no lock. The event with number n is at n - 1.

    It is written by the turn's producer if that is `local`, and otherwise copied from the store.
    """

    __slots__ = (
        "__weakref__",
        "_at_first_read",
        "_ending_at",
        "_lock",
        "_message",
        "_renderings",
        "_watchers",
        "cut_short",
        "events",
        "local",
        "readers",
        "total",
        "turn_id",
    )

    def __init__(self, turn_id: str) -> None:
        self.turn_id = turn_id
        self.events = PackedList(Event)
        # The final length. It is set before the last events are added, so that a reader who sees
        # the terminal event always knows it for the last.
        self.total = sys.maxsize
        self.cut_short = False  # The last event is an error of the hub's, with no number.
        self.local = False
        self.readers = 0  # A hint: it still counts a cursor that was dropped without `close()`.
        self._at_first_read: Callable[[], None] | None = None
        self._ending_at = sys.maxsize
        self._lock = threading.Lock()  # Lets nothing be added after the end.
        self._message: _Message | None = None
        self._watchers: dict[Callable[[], object], bool] = {}
        self._renderings: dict[Encoding, Rendering] = {}

    @property
    def ended(self) -> bool:
        return self.events.length >= self.total

    @property
    def published(self) -> int:
        """How many events there are, without the last ones that `extend` was given."""
        return min(self.events.length, self._ending_at)

    def call_at_first_read(self, callback: Callable[[], None] | None) -> None:
        self._at_first_read = callback

    def note_read(self) -> None:
        """A reader calls this as it begins to wait."""
        if (callback := self._at_first_read) is not None:
            callback()

    def append(self, event: Event) -> None:
        with self._lock:
            if self.events.length < self.total:
                self.events.append(event)
        if self._watchers:
            self.notify()

    def extend(self, events: Sequence[Event], *, final: bool, cut_short: bool = False) -> None:
        with self._lock:
            if self.ended:
                return
            if final:
                self.cut_short = cut_short
                self._ending_at = self.events.length
                self.total = self.events.length + len(events)
            self.events.extend(events)
        self.notify()

    def cut(self, error: Event) -> None:
        """End the log with an error that every reader gets, wherever its cursor is."""
        self.extend([error], final=True, cut_short=True)

    def watch(self, callback: Callable[[], object]) -> None:
        """Call `callback` once, on the writer's thread, at the next change.

        It must not block or raise. To miss nothing, watch first and look at the log afterwards.
        """
        self._watchers[callback] = True

    def unwatch(self, callback: Callable[[], object]) -> None:
        self._watchers.pop(callback, None)

    def notify(self) -> None:
        watchers = self._watchers
        for callback in watchers.copy():
            if watchers.pop(callback, False):
                callback()

    def snapshot(self) -> ParsedStream:
        """Return the message so far. It reads only the events that are new since the last time."""
        self._message = message = self._message or _Message()
        return message.catch_up(self.events)

    def rendering(self, encoding: Encoding) -> "Rendering":
        found = self._renderings.get(encoding)
        return found or self._renderings.setdefault(encoding, Rendering(self.events, encoding()))


class _Message:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the two below.
        self._accumulator = Accumulator()
        self._position = 0

    def catch_up(self, events: Sequence[Event]) -> ParsedStream:
        with self._lock:
            for event in events[self._position :]:
                self._position += 1
                self._accumulator.feed(event)
            return self._accumulator.snapshot()


class Rendering:
    """A log's events in one encoding, each encoded once for all readers."""

    __slots__ = ("_encode", "_events", "_failed", "_frames", "_last_read", "_lock")

    def __init__(self, events: PackedList[Event], encode: Encoder) -> None:
        self._events = events
        self._encode = encode
        self._lock = threading.Lock()  # Gives the encoder each event once, in order.
        self._frames = PackedList(bytes)
        self._failed = False  # For good: the encoder has state, so it cannot be tried again.
        self._last_read = _NOTHING_READ  # Several live readers all ask for the same.

    def encode_until(self, stop: int) -> list[bytes]:
        """Return the frames that this call has made."""
        fresh: list[bytes] = []
        with self._lock:
            if not self._failed:
                events = self._events.between(self._frames.length, min(stop, self._events.length))
                try:
                    fresh += map(self._encode, events)  # It keeps what came before a failure.
                except Exception:
                    self._failed = True
                    logger.exception("An event could not be encoded, so its readers stop there.")
                finally:
                    self._frames.extend(fresh)
        return fresh

    def read(self, start: int, stop: int, max_bytes: int) -> tuple[bytes, int]:
        """Return frames from `start` on, until one passes `max_bytes` at most, and their stop."""
        last_start, found = self._last_read
        if last_start == start and found[1] == stop:
            return found
        frames = self._frames
        if stop - start > 1:
            stop = min(stop, start + max_bytes // _USUAL_FRAME_BYTES + 1)
        ready = self.encode_until(stop) if frames.length < stop else []
        is_first = len(ready) == stop - start and not self._failed
        if not is_first:
            ready = frames.between(start, min(stop, frames.length))
            if not ready:
                raise CannotResume("The turn has an event that cannot be encoded.")
        if len(ready) > 1:
            del ready[bisect_left(list(accumulate(map(len, ready))), max_bytes) + 1 :]
        found = b"".join(ready), start + len(ready)
        if not is_first and len(found[0]) <= _MAX_REMEMBERED_BYTES:
            self._last_read = start, found
        return found
