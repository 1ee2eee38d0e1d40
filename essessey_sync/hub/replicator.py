"""Copies this process's turns to the store, in batches across turns, and renews their leases."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

from essessey_sync.core.event import Event
from essessey_sync.core.threads import Service
from essessey_sync.errors import StoreUnavailable
from essessey_sync.hub import failures
from essessey_sync.hub.health import Health
from essessey_sync.hub.replica import Replica
from essessey_sync.hub.settings import Settings
from essessey_sync.stores.turns import Batch, Refusal, Seal, TurnStore

logger = logging.getLogger(__name__)

_MAX_WRITE_BYTES = 4 * 1024 * 1024
_LARGE_BACKLOG = 8192
_BUSY_TURNS = 32
_POSTPONE_SECONDS = 0.25
# How many postponed turns are written at a time: this many, or this share of all if that is more.
_POSTPONED_TURNS = 100
_POSTPONED_SHARE = 0.25
_MAX_RETRY_SECONDS = 0.2


class Listener(Protocol):
    """Is told what the store made of a turn's ending, on the replicator's thread."""

    def on_stored(self) -> None: ...

    def on_released(self) -> None: ...

    def on_reaped(self, terminal: Event) -> None: ...


class _Entry(NamedTuple):
    listener: Listener
    on_event: Callable[[], None]


class Replicator:
    """Any thread may call the public methods, and only the last four wait for the store.

    The store takes a batch only at its log's end, and otherwise says where that is. So after a
    lost reply, or a restart that lost some writes, we go on from there: no duplicate and no gap.

    A write costs by the turn, not by the event. So a process with many turns postpones the writes
    of those that have a reader here, as it is unlikely that anyone waits for them elsewhere.
    """

    def __init__(
        self, store: TurnStore, settings: Settings, health: Health, is_needed: Callable[[], bool]
    ) -> None:
        self.service = Service("replicator", self._step, lambda: is_needed() or bool(self._entries))
        self._store = store
        self._settings = settings
        self._health = health
        self._outage_limit = settings.outage_limit
        self._entries: dict[Replica, _Entry] = {}
        self._changed: deque[Replica] = deque()
        self._is_gathering = False  # A write is coming anyway, so an event need not wake us.
        self._next_renewal = 0.0
        self._stepped = threading.Condition()  # Wakes those who wait for the store.
        # The thread's own:
        self._postponed: dict[Replica, None] = {}  # The oldest first.
        self._postponed_until = 0.0
        self._is_behind = False  # The last write left some of what was waiting.
        self._outage_began = math.inf  # Since when every write has failed.

    @property
    def replicas(self) -> list[Replica]:
        """The turns that the store has not released yet."""
        return list(self._entries)

    @property
    def is_failing(self) -> bool:
        return self._outage_began < math.inf

    def add(self, replica: Replica, listener: Listener) -> None:
        on_event = partial(self._on_event, replica)
        self._entries[replica] = _Entry(listener, on_event)
        on_event()

    def seal(self, replica: Replica, seal: Seal, *, release: bool) -> None:
        replica.seal = seal
        replica.release |= release
        self._hurry(replica)

    def release(self, replica: Replica, *, paid: bool) -> None:
        replica.paid = paid
        replica.release = True
        self._hurry(replica)

    def renew_now(self) -> None:
        self._next_renewal = 0
        self.service.wake()

    def limit_outage(self, seconds: float) -> None:
        """From now on, let turns wait at most this long for a store that is out."""
        self._outage_limit = min(self._outage_limit, seconds)

    def refuse(self, replica: Replica, ending: str) -> None:
        """Give up a turn that the store has erased, or has reaped with this ending."""
        replica.is_refused = True
        if (entry := self._entries.get(replica)) is not None:
            self.drop(replica)
            entry.listener.on_reaped(failures.reaped_event(replica.record.id, ending))

    def drop(self, replica: Replica) -> None:
        if (entry := self._entries.pop(replica, None)) is not None:
            replica.log.unwatch(entry.on_event)

    def allow_recovery(self, replica: Replica) -> None:
        """The turn's transaction has committed, so another process may go on with it."""
        if replica.awaits_commit:
            with suppress(StoreUnavailable):
                term = self._settings.lease_term
                self._store.claim(replica.record.id, replica.holder, term, recoverable=True)

    def is_erased(self, replica: Replica) -> bool:
        """Ask the store, unless it is out. Its notice of that may still be on its way."""
        with suppress(StoreUnavailable):
            states = {} if self.is_failing else self._store.states([replica.record.id])
            return states.get(replica.record.id) == "erased"
        return False

    def wait_until(self, replica: Replica, length: int, give_up: Callable[[], bool]) -> None:
        """Wait until the store has this many events of the turn, unless it is out."""
        replica.awaited = length
        self._hurry(replica)
        self._wait(replica, lambda: replica.stored >= length or self.is_failing or give_up())

    def confirm_lease(
        self, replica: Replica, in_outage_until: float, give_up: Callable[[], bool]
    ) -> None:
        """If the lease may have lapsed, wait to learn whether the turn was reaped."""

        def is_known() -> bool:
            now = time.monotonic()
            is_fresh = now - replica.renewed_at < self._settings.lease_term
            return is_fresh or (self.is_failing and now >= in_outage_until) or give_up()

        self._wait(replica, is_known)

    def _wait(self, replica: Replica, is_over: Callable[[], bool]) -> None:
        with self._stepped:
            while replica in self._entries and not is_over():
                self._stepped.wait(_MAX_RETRY_SECONDS)

    def _on_event(self, replica: Replica) -> None:
        self._changed.append(replica)
        if not self._is_gathering:
            self.service.wake()

    def _hurry(self, replica: Replica) -> None:
        self._changed.append(replica)
        self.service.wake()

    def _step(self) -> float:
        """Write, and return how long to wait before the next write."""
        settings = self._settings
        self._is_gathering = True
        try:
            wrote = self._write()
        except Exception as error:
            self._next_renewal = 0  # The retry then takes in every turn.
            self._health.failed(error)
            self._note_outage()
            return min(_MAX_RETRY_SECONDS, settings.sweep_interval / 4)
        finally:
            with self._stepped:
                self._stepped.notify_all()
        if wrote and self.is_failing:
            logger.warning("The store takes writes again.")
        self._outage_began = math.inf
        if wrote:
            return (
                0 if self._is_behind else min(self._store.write_interval, settings.sweep_interval)
            )
        self._is_gathering = False
        return 0 if self._changed else min(_POSTPONE_SECONDS, settings.sweep_interval)

    def _note_outage(self) -> None:
        now = time.monotonic()
        self._outage_began = min(self._outage_began, now)
        for replica in self.replicas:
            excess = now - max(self._outage_began, replica.renewed_at) - self._outage_limit
            if excess > 0:  # Its readers are let go, but the store may yet get the turn.
                replica.outage = failures.STORE_UNAVAILABLE
            if excess > self._settings.ttl:
                self.drop(replica)

    def _write(self) -> bool:
        """Write what is waiting, and renew if it is time. Returns whether there was anything."""
        now = time.monotonic()
        due = dict.fromkeys([self._changed.popleft() for _ in range(len(self._changed))])
        renew = now >= self._next_renewal
        if renew:
            self._next_renewal = now + self._settings.lease_term / 4
            due.update(dict.fromkeys(self.replicas))
        if now >= self._postponed_until:
            self._postponed_until = now + _POSTPONE_SECONDS
            due.update(dict.fromkeys(self._take_postponed()))
        self._is_behind = False
        batches = self._batches(due, renew)
        if batches:
            refusals = self._store.write(list(batches.values()), self._settings.lease_term)
            for replica, batch in batches.items():
                if (entry := self._entries.get(replica)) is not None:
                    self._settle(replica, entry.listener, batch, refusals.get(batch.turn_id), now)
        return bool(batches)

    def _take_postponed(self) -> list[Replica]:
        """A crowd takes turns, which spares the store and keeps each write short."""
        count = max(_POSTPONED_TURNS, math.ceil(len(self._entries) * _POSTPONED_SHARE))
        taken = list(islice(self._postponed, count))
        for replica in taken:
            del self._postponed[replica]
        return taken

    def _batches(self, due: dict[Replica, None], renew: bool) -> dict[Replica, Batch]:
        batches = {}
        room = _MAX_WRITE_BYTES
        is_busy = len(self._entries) > _BUSY_TURNS
        for replica in due:
            if (entry := self._entries.get(replica)) is None:
                continue
            if is_busy and replica.log.readers and replica.backlog and not replica.is_urgent:
                self._postponed[replica] = None
            else:
                replica.log.watch(entry.on_event)
            if renew or replica.backlog or replica.has_ending_to_write:
                batch = batches[replica] = replica.next_batch(renew=renew, with_events=room > 0)
                room -= len(batch.events)
        return batches

    def _settle(
        self, replica: Replica, listener: Listener, batch: Batch, refusal: Refusal | None, at: float
    ) -> None:
        if isinstance(refusal, str):
            if refusal == "missing":
                self._restore(replica)
                return
            # Only the store knows whether it has promised a recovery.
            reaped = self._store.lookup(batch.turn_id) if replica.record.recoverable else None
            self.refuse(replica, reaped.ending if reaped else refusal)
            return
        replica.outage = None
        if batch.renew:
            replica.renewed_at = at
        replica.stored = batch.stop if refusal is None else refusal
        replica.is_sealed = refusal is None and batch.seal is not None
        if replica.is_sealed and batch.release:
            self.drop(replica)
            listener.on_released()
            return
        if replica.is_sealed:
            listener.on_stored()
        if replica.backlog or replica.has_ending_to_write:
            self._changed.append(replica)
            self._is_behind |= replica.is_urgent or replica.backlog > _LARGE_BACKLOG

    def _restore(self, replica: Replica) -> None:
        """Put back a turn that the store has lost, unless it may have been reaped and expired."""
        term, ttl, now = self._settings.lease_term, self._settings.ttl, time.monotonic()
        if (
            now - replica.renewed_at < term + ttl
            and self._store.create(replica.record, replica.holder, term, ttl, restoring=True)
            is None
        ):
            logger.warning("The store lost turn %s, which is written again.", replica.record.id)
            replica.stored, replica.is_sealed, replica.renewed_at = 0, False, now
            self._is_behind = True
            self._changed.append(replica)
        else:
            replica.outage = failures.STORE_LOST_TURN
            self.drop(replica)
