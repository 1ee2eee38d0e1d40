"""The message as of any earlier event, at no cost until it is asked for."""

import threading
from typing import Any

from msgspec import Struct

from essessey_sync.core.event import Event
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.parsed import ParsedStream


class Revision(Struct, frozen=True):
    """New values for attributes of an accumulator, which no event carried."""

    fields: dict[str, Any]

    def apply(self, accumulator: Accumulator) -> None:
        for name, value in self.fields.items():
            setattr(accumulator, name, value)


class Replay:
    """Keeps a turn's steps, and replays them into an accumulator that trails the live one.

    Asking in order replays each step once. Asking for an earlier moment replays from the start.
    """

    def __init__(self) -> None:
        self.steps: list[Event | Revision] = []  # Only appended to, so it needs no lock.
        self._lock = threading.Lock()  # Guards the three below.
        self._trailing = Accumulator(quiet=True)
        self._replayed = 0
        self._message = ParsedStream()

    def message_after(self, count: int) -> ParsedStream:
        """Return the message that the first `count` steps make."""
        with self._lock:
            if count != self._replayed:
                if count < self._replayed:
                    self._trailing, self._replayed = Accumulator(quiet=True), 0
                for step in self.steps[self._replayed : count]:
                    if isinstance(step, Revision):
                        step.apply(self._trailing)
                    else:
                        self._trailing.feed(step)
                self._replayed, self._message = count, self._trailing.snapshot()
            return self._message
