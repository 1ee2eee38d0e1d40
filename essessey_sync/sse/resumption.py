"""Which events of a resumed stream are new. It does no I/O.

An event's place is the last id and how many events have come since, because SSE lets events share
an id. After a reconnect, an event whose place was already filled is a repeat if it has the same
bytes, and part of another turn if not. Ids that count up from the turn's start, as ours do, are
also checked for gaps.
"""

from essessey_sync.core.event import Event
from essessey_sync.errors import EventsLost, TransportError
from essessey_sync.message import wire
from essessey_sync.message.outbox import join_event_id, split_event_id

_CHECKED_NAMES = frozenset({wire.MESSAGE_START, wire.ERROR})


class Resumption:
    """Admits each event of one turn once, over any number of connections."""

    def __init__(self, last_event_id: str = "") -> None:
        self.last_event_id = last_event_id  # Of the last event admitted.
        self._digests: dict[tuple[str, int], int] = {}  # By place.
        self._epoch: str | None = None  # Set if the ids count up.
        self._number = 0
        # Nearly every event has just the next id. Such a run is digested only if that is needed.
        self._expected: str | None = None
        self._run: list[Event] = []
        self.reconnected()

    def reconnected(self) -> None:
        self._end_run()
        self._catching_up = bool(self._digests)
        self._connection_id: str | None = None  # The last that this connection has sent.
        self._place = self.last_event_id, 0

    def admit(self, event: Event) -> bool:
        """Return whether `event` is new. Raises if it cannot follow those that were admitted."""
        id = event.id
        if id == self._expected and id is not None and event.event not in _CHECKED_NAMES:
            self._run.append(event)
            self._number = number = self._number + 1
            self._expected = f"{self._epoch}.{number + 1}"
            self.last_event_id = id
            return True
        self._end_run()
        has_own_id = id != self._connection_id
        self._connection_id = event.id
        if has_own_id:
            self._place = event.id or "", 0
        elif event.event == wire.ERROR:  # About this connection: it has no place in the turn.
            return True
        elif event.event == wire.PING:
            return not self._catching_up
        else:
            self._place = self._place[0], self._place[1] + 1

        digest = _digest(event)
        if self._epoch is not None and self._digests.get((self._place[0], 0)) == digest:
            return False
        if self._catching_up and self._place in self._digests:
            if self._digests[self._place] != digest:
                raise _another_turn()
            return False
        if event.event == wire.MESSAGE_START and self._digests:
            raise _another_turn()
        if has_own_id:
            self._count(event)
        self._catching_up = False
        self._digests[self._place] = digest
        self.last_event_id = self._place[0]
        if self._epoch is not None and event.event != wire.ERROR:
            self._expected = join_event_id(self._epoch, self._number + 1)
        return True

    def _end_run(self) -> None:
        for event in self._run:
            self._connection_id, self._place = event.id, (event.id or "", 0)
            self._digests[self._place] = _digest(event)
        self._expected, self._run = None, []

    def _count(self, event: Event) -> None:
        epoch, number = split_event_id(event.id or "")
        if not self._digests and epoch and number.isdecimal():
            before = join_event_id(epoch, int(number) - 1)
            if before == self.last_event_id or (event.event, number) == (wire.MESSAGE_START, "1"):
                self._epoch, self._number = epoch, int(number) - 1
        if self._epoch is not None:
            self._number += 1
            if epoch != self._epoch:
                raise _another_turn()
            if number != str(self._number) and event.event != wire.ERROR:
                raise EventsLost(f"Expected event {self._number} of the turn, and got {number}.")


def _digest(event: Event) -> int:
    return hash((event.event, event.data))


def _another_turn() -> TransportError:
    return TransportError("The server went on with another turn, or one that it cannot resume.")
