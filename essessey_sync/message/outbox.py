"""What a publisher and its blocks share: the lock, the ids and the way to the sink."""

import logging
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import Sink
from essessey_sync.errors import PartialDelivery, ProtocolError, TurnCancelled
from essessey_sync.message.accumulator import Accumulator

logger = logging.getLogger(__name__)

Lock = AbstractContextManager[object]


def split_event_id(event_id: str) -> tuple[str, str]:
    """Return the epoch and the sequence number, which counts from 1."""
    epoch, _, number = event_id.rpartition(".")
    return epoch, number


def join_event_id(epoch: str, number: object) -> str:
    return f"{epoch}.{number}"


class Outbox:
    """Numbers events and hands them to the sink. Hold `lock` to call any method."""

    __slots__ = (
        "_emit",
        "_id_prefix",
        "_sent",
        "_warned",
        "cancelled",
        "ended",
        "failure",
        "lock",
        "message",
    )

    def __init__(self, sink: Sink, epoch: str, lock: Lock | None) -> None:
        # Guards all of a turn's state. The sink is called under it, because ids must reach the
        # sink in order, and it is reentrant so that a sink may take a snapshot.
        self.lock: Lock = lock or threading.RLock()
        self.message = Accumulator()
        self.ended = False
        self.cancelled = False
        self.failure: Exception | None = None  # Set once the sink has refused an event.
        self._emit = sink.emit
        self._id_prefix = join_event_id(epoch, "")
        self._sent = 0
        self._warned = False

    def send(self, name: str, data: bytes) -> Event:
        """Emit an event. One that the sink refuses uses no number, and its error propagates."""
        number = self._sent + 1
        event = Event(name, data, f"{self._id_prefix}{number}")
        try:
            self._emit(event)
        except PartialDelivery:
            if not self._warned:
                self._warned = True
                logger.exception("A sink failed. The turn goes on with the others.")
        except Exception as failure:
            self.failure = failure
            raise
        self._sent = number
        return event

    def record(self, name: str, data: bytes) -> None:
        """Emit an event and add it to the message."""
        self.message.feed(self.send(name, data))

    def restore(self, events: Sequence[Event]) -> None:
        """Go on from events that the sink already has."""
        for event in events:
            self.message.feed(event)
        self._sent += len(events)

    def require_live(self) -> None:
        if self.cancelled:
            raise TurnCancelled("The turn was stopped.")
        if self.ended:
            raise ProtocolError("The turn has ended, so nothing more can be published.")
