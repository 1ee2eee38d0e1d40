"""From a prefix's messages to whole turns. It does no I/O and takes no lock.

The rules that it keeps:

- The first turn seen is the current one, until its terminal event.
- Other turns never mix with it. They are passed over, or with `many_turns` wait for their go.
- A gap in a turn's numbers is `EventsLost`. A turn that was under way when we subscribed is not.
- Messages with no numbers cannot show a gap, so a disconnect in their midst counts as one.
"""

from collections.abc import Callable

from essessey_sync.core.event import Event
from essessey_sync.errors import EventsLost, SlowConsumer
from essessey_sync.message.wire import MESSAGE_START, TERMINAL
from essessey_sync.nats.envelope import turn_of


class Sequencer:
    def __init__(self, deliver: Callable[[Event], None], many_turns: bool, max_held: int) -> None:
        self.current: str | None = None
        self.done = False
        self._deliver = deliver
        self._many_turns = many_turns
        self._max_held = max_held
        self._last: int | None = None  # The number of the current turn's latest message.
        self._was_disconnected = False
        self._held: dict[str, list[tuple[Event, int | None]]] = {}
        self._held_count = 0

    def take(self, event: Event, number: int | None) -> None:
        turn = turn_of(event)
        if self.current is None or self.current == turn:
            self._advance(turn, event, number)
            if self._held and self.current is None:
                self._release()
        elif self._many_turns:
            if self._held_count >= self._max_held:
                raise SlowConsumer("Too many events of later turns wait for this one to end.")
            self._held.setdefault(turn, []).append((event, number))
            self._held_count += 1

    def disconnected(self) -> None:
        self._was_disconnected = True
        if self.current is not None and self._last is None:
            raise EventsLost("The NATS connection dropped in a turn that has no message numbers.")

    def _advance(self, turn: str, event: Event, number: int | None) -> None:
        if self.current is None:
            at_start = event.event == MESSAGE_START if number is None else number == 1
            if self._was_disconnected and not at_start:
                raise EventsLost("The turn's start was lost while NATS was disconnected.")
            self.current = turn
        elif number is not None and self._last is not None and number > self._last + 1:
            raise EventsLost(f"{number - self._last - 1} of the turn's NATS messages never came.")
        self._last = number
        self._deliver(event)
        if event.event in TERMINAL:
            self.current = None
            self.done = not self._many_turns

    def _release(self) -> None:
        while self._held and self.current is None:
            turn = next(iter(self._held))
            for event, number in self._held.pop(turn):
                self._held_count -= 1
                self._advance(turn, event, number)
