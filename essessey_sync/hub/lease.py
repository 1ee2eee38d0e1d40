"""What the store has of a local turn, and what it is still owed."""

import threading
import time
from collections.abc import Callable

from essessey_sync.core.event import Event
from essessey_sync.hub import verdicts
from essessey_sync.hub.log import TurnLog
from essessey_sync.message.parsed import ErrorInfo
from essessey_sync.stores.turns import Batch, TurnRecord, pack_events

_MAX_BATCH_EVENTS = 8192
_BATCH_BYTES = 1024 * 1024  # What a full batch aims at.
_CONFIRM_SECONDS = 5.0


class Lease:
    """The meeting point of a run, which finishes and waits, and the writer, which decides."""

    def __init__(
        self,
        record: TurnRecord,
        holder: str,
        log: TurnLog,
        hold: float,
        claimed_at: float,
        on_finished: Callable[["Lease"], None],
        on_released: Callable[["Lease"], None],
    ) -> None:
        self.record = record
        self.holder = holder
        self.log = log
        self.events = log.events  # All that the store should have.
        self.finished = False  # `events` ends with the terminal event.
        self.stored = 0
        self.renewed_at = claimed_at
        self.verdict: Event | None = None  # What readers get in place of the last events.
        self.released = threading.Event()  # Readers have their ending.
        self._batch_events = _MAX_BATCH_EVENTS  # Learned, so that a backlog is packed only once.
        self._hold = hold
        self._on_finished = on_finished
        self._on_released = on_released
        self._last_events: list[Event] = []
        self._decided = False
        # Guards the decision, and keeps `events` and `finished` in step.
        self._changed = threading.Condition(threading.Lock())

    @property
    def awaits_store(self) -> bool:
        return self.finished and not self._decided

    def next_batch(self, *, renew: bool, with_events: bool) -> Batch:
        with self._changed:
            events, length, finished = self.events, len(self.events), self.finished
        start = self.stored
        count = min(length - start, self._batch_events) if with_events else 0
        packed = b""
        while count > 0:
            packed = pack_events(events[start : start + count])
            fitting = max(1, count * _BATCH_BYTES // len(packed))
            self._batch_events = min(fitting, _MAX_BATCH_EVENTS)
            if count <= 2 * fitting:
                break
            count = fitting
        stop = start + count
        final = finished and stop == length
        return Batch(self.record.id, self.holder, start, stop, packed, final, renew)

    def renewed(self, at: float) -> None:
        with self._changed:
            self.renewed_at = at
            self._changed.notify_all()

    def is_lost(self) -> bool:
        """Whether the turn was reaped, or will be. After a freeze, this waits a while to know."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._decided or time.monotonic() - self.renewed_at < self._hold,
                _CONFIRM_SECONDS,
            )
            was_reaped = self.verdict is not None and self.verdict.id is not None
            return was_reaped or self.released.is_set()

    def finish(self, last_events: list[Event]) -> None:
        """Owe the store the last events, which readers do not get until it has them."""
        with self._changed:
            self._last_events = last_events
            self.events = self.events + last_events
            self.finished = True
        self._on_finished(self)

    def decide(self, verdict: Event | None) -> None:
        """Settle the turn: with None if the store has its ending. The first decision counts."""
        with self._changed:
            if not self._decided:
                self._decided, self.verdict = True, verdict
                self._changed.notify_all()

    def wait_for_outcome(self) -> list[Event]:
        """Return the events that end the turn. The keeper's outage limit bounds the wait."""
        with self._changed:
            self._changed.wait_for(lambda: self._decided)
            return self._last_events if self.verdict is None else [self.verdict]

    def release(self, *, otherwise: ErrorInfo) -> None:
        """Give readers the outcome, or this error if there is none yet. Safe to repeat."""
        self.decide(verdicts.unrecorded(otherwise))
        with self._changed:
            if self.events is self.log.events:  # A verdict is for readers, not for the store.
                self.events = self.events.copy()
        self._on_released(self)
        self.log.on_first_read = None
        self.log.extend(self.wait_for_outcome(), final=True, cut_short=self.verdict is not None)
        self.released.set()
