"""How much of a local turn the store has."""

from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.message.parsed import ErrorInfo
from essessey_sync.stores.turns import Batch, Seal, TurnRecord, pack_events

_MAX_BATCH_EVENTS = 8192
_BATCH_BYTES = 1024 * 1024  # What a full batch aims at.


class Replica:
    """Only the `Replicator` changes it. Others may read any attribute."""

    def __init__(
        self,
        record: TurnRecord,
        holder: str,
        log: TurnLog,
        claimed_at: float,
        *,
        awaits_commit: bool,
    ) -> None:
        self.record = record
        self.holder = holder
        self.log = log
        self.awaits_commit = awaits_commit  # The store is told only then that it is recoverable.
        # What the turn has asked for:
        self.seal: Seal | None = None
        self.release = False
        self.paid = False
        self.awaited = 0  # Someone waits until the store has this many events.
        # What the store has answered:
        self.stored = len(log.events)  # A continuing turn is created with its opening.
        self.renewed_at = claimed_at
        self.is_sealed = False
        self.is_refused = False  # The store has given the turn another ending, or erased it.
        self.outage: ErrorInfo | None = None  # Set while the turn must not wait for the store.
        self._batch_events = _MAX_BATCH_EVENTS  # Learned, so that a backlog is packed only once.

    @property
    def length(self) -> int:
        """How many events the store will have, with those of the ending."""
        return self.log.published if self.seal is None else self.seal.last.stop

    @property
    def backlog(self) -> int:
        return self.log.published - self.stored

    @property
    def is_urgent(self) -> bool:
        return self.seal is not None or self.stored < self.awaited

    @property
    def has_ending_to_write(self) -> bool:
        return self.seal is not None and (self.release or not self.is_sealed)

    def next_batch(self, *, renew: bool, with_events: bool) -> Batch:
        # Read in the reverse of the order in which they are set, so a release always has its seal.
        release, paid, seal, length = self.release, self.paid, self.seal, self.log.published
        start = self.stored
        count = min(length - start, self._batch_events) if with_events else 0
        packed = b""
        while count > 0:
            packed = pack_events(self.log.events.between(start, start + count))
            fitting = max(1, count * _BATCH_BYTES // len(packed))
            self._batch_events = min(fitting, _MAX_BATCH_EVENTS)
            if count <= 2 * fitting:
                break
            count = fitting
        stop = start + count
        ending = (seal, release, paid) if seal and stop == length else (None, False, False)
        return Batch(self.record.id, self.holder, renew, start, stop, packed, *ending)
