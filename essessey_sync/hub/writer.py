"""Writes local turns behind to the store, in batches across turns."""

import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from essessey_sync.hub import verdicts
from essessey_sync.hub.lease import Lease
from essessey_sync.hub.settings import Settings
from essessey_sync.stores.turns import PRODUCER_LOST, Batch, Refusal, TurnStore

logger = logging.getLogger(__name__)

_MAX_WRITE_BYTES = 4 * 1024 * 1024
_LARGE_BACKLOG = 8192
_BUSY_TURNS = 32
_REST_SECONDS = 0.25


class Writer:
    """The keeper's thread calls `flush`. Any thread may call `add`, `mark` and `drop`.

    The store takes a batch only at its log's end, and otherwise says where that is. So after a
    lost reply, or a restart that lost some writes, we go on from there: no duplicate and no gap.

    A write costs by the turn, not by the event. So a process with many turns lets those that have
    a reader here rest between writes, as it is unlikely that anyone waits for them elsewhere.
    """

    def __init__(self, store: TurnStore, settings: Settings, wake: Callable[[], None]) -> None:
        self.leases: dict[Lease, Callable[[], None]] = {}  # Each with its log's watcher.
        self.lingering = False  # A flush is coming anyway, so new events need not wake the thread.
        self.behind = False  # The last flush left some of what was waiting.
        self._store = store
        self._settings = settings
        self._wake = wake
        self._marked: deque[Lease] = deque()
        self._resting: set[Lease] = set()  # Not watched. The keeper's chores bring a flush.
        self._next_renewal = self._rest_ends = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._marked)

    def backlog(self) -> int:
        return sum(len(lease.events) - lease.stored for lease in self.leases.copy())

    def add(self, lease: Lease) -> None:
        self.leases[lease] = watcher = partial(self.mark, lease)
        lease.log.watch(watcher)

    def mark(self, lease: Lease) -> None:
        self._marked.append(lease)
        if not self.lingering or lease.finished:
            self._wake()

    def renew_now(self) -> None:
        self._next_renewal = 0
        self._wake()

    def drop(self, lease: Lease) -> None:
        if (watcher := self.leases.pop(lease, None)) is not None:
            lease.log.unwatch(watcher)
        self._resting.discard(lease)

    def flush(self) -> bool:
        """Write what is waiting, and renew if it is time. Returns whether there was anything."""
        now = time.monotonic()
        due = dict.fromkeys([self._marked.popleft() for _ in range(len(self._marked))])
        renew = now >= self._next_renewal
        if renew:
            due.update(dict.fromkeys(self.leases.copy()))
        if now >= self._rest_ends:
            self._rest_ends = now + _REST_SECONDS
            rested, self._resting = self._resting, set()
            due.update(dict.fromkeys(rested.copy()))
        self.behind = False
        try:
            batches = self._batches(due, renew)
            if not batches:
                return False
            refusals = self._store.write(list(batches.values()), self._settings.hold)
            for lease, batch in batches.items():
                self._settle(lease, batch, refusals.get(batch.turn_id), now)
        except Exception:
            self._next_renewal = 0  # The retry then takes in every lease.
            raise
        if renew:
            self._next_renewal = now + self._settings.hold / 4
        return True

    def _batches(self, due: dict[Lease, None], renew: bool) -> dict[Lease, Batch]:
        batches = {}
        room = _MAX_WRITE_BYTES
        busy = len(self.leases) > _BUSY_TURNS
        for lease in due:
            if (watcher := self.leases.get(lease)) is None:
                continue
            if busy and lease.log.readers and len(lease.events) > lease.stored:
                self._resting.add(lease)
            else:
                lease.log.watch(watcher)
            if renew or len(lease.events) > lease.stored:
                batch = batches[lease] = lease.next_batch(renew=renew, with_events=room > 0)
                room -= len(batch.events)
        return batches

    def _settle(self, lease: Lease, batch: Batch, refusal: Refusal | None, at: float) -> None:
        if refusal == "reaped":
            lease.decide(verdicts.recorded(batch.turn_id, PRODUCER_LOST))
            self.drop(lease)
            return
        if refusal == "missing":
            self._restore(lease)
            return
        lease.stored = batch.stop if refusal is None else refusal
        if batch.renew:
            lease.renewed(at)
        finished = lease.finished  # First, since `events` is whole once this is true.
        if lease.stored < len(lease.events):
            self._marked.append(lease)
            self.behind |= finished or len(lease.events) - lease.stored > _LARGE_BACKLOG
        elif finished:
            lease.decide(None)
            self.drop(lease)

    def _restore(self, lease: Lease) -> None:
        """Put back a turn that the store has lost, unless it may have been reaped and expired."""
        hold, ttl, now = self._settings.hold, self._settings.ttl, time.monotonic()
        recent = now - lease.renewed_at < hold + ttl
        if recent and self._store.create(lease.record, lease.holder, hold, ttl) is None:
            logger.warning("The store lost turn %s, which is written again.", lease.record.id)
            lease.stored = 0
            lease.renewed(now)
            self.behind = True
            self._marked.append(lease)
        else:
            lease.decide(verdicts.unrecorded(verdicts.STORE_LOST_TURN))
            self.drop(lease)
