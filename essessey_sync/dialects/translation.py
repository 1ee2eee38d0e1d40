"""A turn's events as a reader gets them. It does no I/O and takes no lock."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from essessey_sync.core.event import Event
from essessey_sync.dialects.base import Dialect, Reading
from essessey_sync.message import wire
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.changes import TurnEnded
from essessey_sync.message.deltas import merge_deltas
from essessey_sync.message.hiding import Hider
from essessey_sync.message.joining import Joiner

_PING = Event(wire.PING, wire.payload(wire.PING))


class Form(NamedTuple):
    """How a reader wants a turn. Readers with equal forms get the same events."""

    dialect: Dialect | None = None
    hidden: frozenset[str] = frozenset()

    @property
    def resumes(self) -> bool:
        return self.dialect is None or self.dialect.resumes

    @property
    def is_quick(self) -> bool:
        return self.dialect is None or self.dialect.is_quick


class Translation:
    """Feed it one turn in batches, none of which spans two parts of a message."""

    def __init__(
        self, form: Form, turn_id: str = "", *, had: int = 0, in_watch: bool = False
    ) -> None:
        """The reader has `had` that many events, so nothing is given for them."""
        self._had = had
        self._hider = Hider(form.hidden) if form.hidden else None
        self._message = Accumulator(quiet=True)
        self._joiner = None if form.resumes else Joiner(self._message)
        reading = Reading(self._message, turn_id, in_watch)
        self._translator = None if form.dialect is None else form.dialect.translator(reading)

    def feed(self, events: Sequence[Event]) -> Sequence[Event]:
        if self._translator is None and self._hider is not None and not self._had:
            return self._hider.feed(events)  # Spares each token a call.
        if not (self._had and events):
            return self._convert(events)
        # The hub's own error can take the place of events that the reader had from elsewhere.
        is_cut = events[-1].event == wire.ERROR
        count = min(self._had, len(events) - is_cut)
        self._had = 0 if is_cut else self._had - count
        self._convert(events[:count])
        if self._had:
            return ()
        opening = list(self._translator.rejoin()) if self._translator else []
        return [*opening, *self._convert(events[count:])]

    def finish(self) -> Sequence[Event]:
        """The source is over, and no part will follow."""
        if self._translator is None or self._message.ended:
            return ()
        if self._joiner and (error := self._joiner.finish()):
            self._message.feed(error[0])
        self._message.truncate()
        return [*self._translator.translate(TurnEnded()), *self._translator.flush()]

    def _convert(self, events: Sequence[Event]) -> Sequence[Event]:
        shown = events if self._hider is None else self._hider.feed(events)
        translator, joiner = self._translator, self._joiner
        if translator is None or not shown:
            return shown
        last, events = events[-1], shown
        if joiner is not None:
            events = [joined for event in events for joined in joiner.feed(event)]
        translated: list[Event] = []
        for event in merge_deltas(events) if len(events) > 1 else events:
            for change in self._message.feed(event):
                translated += translator.translate(change)
        translated += translator.flush()
        if joiner is None and (translated or last.event in wire.TERMINAL):
            # The client needs the id of the end, or it would ask for the end again and again.
            final = translated.pop() if translated else _PING
            translated.append(Event(final.event, final.data, last.id))
        return translated


class WatchTranslation:
    """Feed it turns that are mixed, as in a watch."""

    def __init__(self, form: Form) -> None:
        self._form = form
        self._turns: dict[str, Translation] = {}

    def feed(self, events: Sequence[Event]) -> Sequence[Event]:
        translated: list[Event] = []
        for turn_id, of_turn in groupby(events, _turn_of):
            run = list(of_turn)
            if not turn_id and all(event.event == wire.PING for event in run):  # The watch's own.
                translated += run
                continue
            if turn_id not in self._turns:
                self._turns[turn_id] = Translation(self._form, turn_id, in_watch=True)
            translated += self._turns[turn_id].feed(run)
            if run[-1].event in wire.TERMINAL:
                del self._turns[turn_id]
        return translated

    def finish(self) -> Sequence[Event]:
        """A watch closes while its turns go on."""
        return ()


AnyTranslation = Translation | WatchTranslation


def _turn_of(event: Event) -> str:
    turn_id, dot, _ = (event.id or "").partition(".")
    return turn_id if dot else ""
