"""The parts of a recovered message as one turn, for a reader that cannot start afresh."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from itertools import chain

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import NOT_JSON, encode
from essessey_sync.core.protocols import close_if_closable
from essessey_sync.message import wire
from essessey_sync.message.accumulator import Accumulator

_INDEXED = frozenset({wire.BLOCK_START, wire.BLOCK_DELTA, wire.BLOCK_STOP})


def is_recovering(event: Event) -> bool:
    """Whether this is an `error` that says that another turn will continue the message."""
    if event.event == wire.ERROR:
        with suppress(*NOT_JSON, LookupError, TypeError):
            return event.json()["error"]["recovering"] is True
    return False


def carried_events(start: Sequence[Event]) -> int:
    """Return how many events of a turn repeat earlier parts, given its first."""
    message = Accumulator(quiet=True)
    for event in start:
        message.feed(event)
    return message.carried.events if message.carried else 0


class Joiner:
    """Takes a turn and the parts that recover it, and gives what one unbroken turn would have sent.

    What a later part repeats is passed over, what it lacks is retracted, and its new blocks get
    indexes that follow the reader's. It does no I/O.
    """

    def __init__(self, message: Accumulator) -> None:
        """The caller feeds `message` all that it is given, before the next part begins."""
        self._message = message
        self._error: Event | None = None  # Held back until the next part has replaced it.
        self._opening: list[Event] = []
        self._next_part = Accumulator(quiet=True)
        self._common: list[int] = []  # The reader's index of each block that the part repeats.
        self._offset: int | None = None  # What is added to the part's other indexes.

    def feed(self, event: Event) -> Sequence[Event]:
        if self._error is not None:
            return self._take_opening(event)
        if event.event == wire.ERROR and is_recovering(event):
            self._error, self._opening, self._next_part = event, [], Accumulator(quiet=True)
            return ()
        return (event if self._offset is None else self._renumbered(event),)

    def finish(self) -> Sequence[Event]:
        """The source is over. If no part came after an error, the error stands."""
        return () if self._error is None else (self._error,)

    def _take_opening(self, event: Event) -> list[Event]:
        self._opening.append(event)
        self._next_part.feed(event)
        carried = self._next_part.carried
        if carried is None or len(self._opening) < carried.events:
            return []
        self._error = None
        had = self._message
        if not (had.started or had.blocks):
            return self._opening
        self._common = []
        for old, new in zip(had.blocks.values(), self._next_part.blocks.values(), strict=False):
            if not old.closed or old.to_dict() != new.to_dict():
                break
            self._common.append(old.index)
        self._offset = max([*had.blocks, *had.retracted], default=-1) + 1 - len(self._common)
        events = []
        if stale := list(had.blocks)[len(self._common) :]:
            events.append(
                Event(wire.BLOCK_RETRACT, wire.payload(wire.BLOCK_RETRACT, indexes=stale))
            )
        # The reader has had all of the application's events, and whatever else has no index.
        missed = (each for each in self._opening if each.event in _INDEXED)
        return events + [
            self._renumbered(e) for e in missed if e.json()["index"] >= len(self._common)
        ]

    def _renumbered(self, event: Event) -> Event:
        if event.event in _INDEXED:
            payload = event.json()
            payload["index"] = self._index(payload["index"])
        elif event.event == wire.BLOCK_RETRACT:
            payload = event.json()
            payload["indexes"] = list(map(self._index, payload["indexes"]))
        else:
            return event
        return Event(event.event, encode(payload), event.id)

    def _index(self, index: int) -> int:
        return self._common[index] if index < len(self._common) else index + (self._offset or 0)


def joined(events: Iterable[Event]) -> Generator[Event, None, None]:
    message = Accumulator(quiet=True)
    joiner = Joiner(message)
    unread, first_part = iter(events), []
    try:
        for event in unread:  # Until an error there is nothing to join, and most turns have none.
            if event.event == wire.ERROR:
                unread = chain([event], unread)
                break
            first_part.append(event)
            yield event
        else:
            return
        for event in first_part:
            message.feed(event)
        for event in unread:
            for given in joiner.feed(event):
                message.feed(given)
                yield given
    finally:
        close_if_closable(events)
    yield from joiner.finish()
