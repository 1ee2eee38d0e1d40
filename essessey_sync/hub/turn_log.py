"""One turn's events in this process, shared by all its readers."""

import sys
import threading
from collections.abc import Callable, Sequence

from essessey_sync.core.event import Event
from essessey_sync.core.packed_list import PackedList
from essessey_sync.core.protocols import Encoder
from essessey_sync.hub.frames import Frames, SharedFrames, make_frames
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.parsed import ParsedStream


class TurnLog:
    """An append-only list that readers index with no lock. The event with number n is at n - 1.

    It is written by the turn's producer if that is `local`, and otherwise copied from the store.
    """

    __slots__ = (
        "__weakref__",
        "_at_first_read",
        "_ending_at",
        "_followers",
        "_framed",
        "_lock",
        "_message",
        "_shared",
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
        self._lock = threading.Lock()  # Guards `_followers`, and lets nothing follow the end.
        self._message: _Message | None = None
        self._watchers: dict[Callable[[], object], bool] = {}
        self._followers: tuple[Callable[[], object], ...] = ()
        self._framed = 0  # How far any reader has been given frames.
        self._shared: SharedFrames | None = None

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
        if self._followers or self._watchers:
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

    def follow(self, callback: Callable[[], object]) -> None:
        """Like `watch`, but at every change. Unlike `watch`, it is slow for many callbacks."""
        with self._lock:
            if callback not in self._followers:
                self._followers += (callback,)

    def unfollow(self, callback: Callable[[], object]) -> None:
        with self._lock:
            self._followers = tuple(each for each in self._followers if each != callback)

    def notify(self) -> None:
        for follower in self._followers:
            follower()
        if watchers := self._watchers:
            for callback in watchers.copy():
                if watchers.pop(callback, False):
                    callback()

    def snapshot(self) -> ParsedStream:
        """Return the message so far. It reads only the events that are new since the last time."""
        self._message = message = self._message or _Message()
        return message.catch_up(self.events)

    def frames(self, encode: Encoder, start: int, stop: int, max_bytes: int) -> Frames:
        """Return about `max_bytes` at most. Nothing is kept until a second reader asks."""
        if start >= self._framed:
            found = make_frames(self.events, encode, start, stop, max_bytes)
            self._framed = found[1]
            return found
        self._shared = shared = self._shared or SharedFrames(self.events)
        return shared.read(encode, start, stop, max_bytes)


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
