"""The thread that writes to the store and keeps the time for a process's turns."""

import logging
import math
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from essessey_sync.core.threads import start_thread
from essessey_sync.hub import verdicts
from essessey_sync.hub.health import Health
from essessey_sync.hub.lease import Lease
from essessey_sync.hub.run import Run
from essessey_sync.hub.settings import Settings
from essessey_sync.hub.writer import Writer
from essessey_sync.stores.turns import TurnRecord, TurnStore

logger = logging.getLogger(__name__)

_NOTICE_POLL_SECONDS = 0.1
_MAX_RETRY_SECONDS = 0.2
_MIN_PURGE_SECONDS, _MAX_PURGE_SECONDS = 0.5, 30.0
_PURGE_STEP_SECONDS = 0.05  # Lets other processes write between the steps of a long purge.
_STUCK_SECONDS = 60.0  # How long past its time limit a turn may take to end.


class Keeper:
    """Flushes, renews leases, passes on cancels, enforces limits, and reaps others' dead turns.

    Any use of the hub starts the thread. Once it has no work, it ends if the hub is closed, or if
    a store that no other process shares is empty. It runs no user code. A forked child gets a new
    keeper.
    """

    def __init__(
        self,
        store: TurnStore,
        settings: Settings,
        health: Health,
        runs: dict[str, Run],
        is_busy: Callable[[], bool],
        on_reaped: Callable[[list[TurnRecord]], None],
    ) -> None:
        self._store = store
        self._settings = settings
        self._health = health
        self._runs = runs
        self._is_busy = is_busy
        self._on_reaped = on_reaped
        self._signals: SimpleQueue[None] = SimpleQueue()
        self.writer = Writer(store, settings, lambda: self._signals.put(None))
        self._lock = threading.Lock()  # Guards the two below.
        self._thread: threading.Thread | None = None
        self._closed = False
        # The thread's own:
        self._next_check = self._next_sweep = self._next_purge = 0.0
        self._outage_began = math.inf  # Since when every write has failed.
        self._saw_it_empty = False

    def ensure_running(self) -> None:
        """Start the thread. It stays at least as long as `is_busy()` does."""
        with self._lock:
            if self._thread is None:
                self._thread = start_thread("keeper", self._loop)

    def close(self, timeout: float) -> None:
        """Give up on what is still unwritten, and wait for the thread to end."""
        for lease in self.writer.leases.copy():
            self.writer.drop(lease)
        with self._lock:
            self._closed = True
            thread = self._thread
        self._signals.put(None)
        if thread is not None:
            thread.join(timeout)

    def _loop(self) -> None:
        while not self._time_to_end():
            pause = self._write()
            self._do_chores()
            if pause is None:
                next_check = self._next_check if self._has_turns else math.inf
                pause = min(next_check, self._next_sweep, self._next_purge) - time.monotonic()
            try:
                self._signals.get(timeout=max(0, pause))
                while not self._signals.empty():
                    self._signals.get()
            except Empty:
                pass

    @property
    def _has_turns(self) -> bool:
        return bool(self._runs or self.writer.leases)

    def _time_to_end(self) -> bool:
        if not (self._closed or self._saw_it_empty):
            return False
        self._saw_it_empty = False
        with self._lock:
            # In this order: whoever has just stopped being busy has left a lease or a turn.
            if not (self._is_busy() or self._has_turns) and (self._closed or self._store.is_empty):
                self._thread = None
            return self._thread is None

    def _write(self) -> float | None:
        """Flush, and return how long to gather before the next flush, or None if idle."""
        self.writer.lingering = True
        try:
            wrote = self.writer.flush()
        except Exception as error:
            self._health.failed(error)
            self._outage_began = min(self._outage_began, time.monotonic())
            return min(_MAX_RETRY_SECONDS, self._settings.tick / 4)
        if wrote and self._outage_began < math.inf:
            logger.warning("The store takes writes again.")
        self._outage_began = math.inf  # After a failure, only having no leases is nothing to write.
        if wrote:
            return 0 if self.writer.behind else min(self._store.linger, self._settings.tick)
        self.writer.lingering = False
        return 0 if self.writer.has_work else None

    def _do_chores(self) -> None:
        now, settings = time.monotonic(), self._settings
        if now >= self._next_check and self._has_turns:
            self._next_check = now + min(_NOTICE_POLL_SECONDS, settings.tick)
            self._attempt(self._enforce_limits)
            if self._outage_began == math.inf:  # A try can take a timeout, which writes need more.
                self._attempt(self._act_on_notices)
        if now >= self._next_sweep:
            self._next_sweep = now + settings.tick
            self._attempt(self._sweep)
        if now >= self._next_purge:
            self._next_purge = now + min(
                max(settings.ttl / 2, _MIN_PURGE_SECONDS), _MAX_PURGE_SECONDS
            )
            self._attempt(self._purge)

    def _attempt(self, chore: Callable[[], None]) -> None:
        try:
            chore()
        except Exception as error:
            self._health.failed(error)

    def _enforce_limits(self) -> None:
        now = time.monotonic()
        if self._outage_began < math.inf:
            for lease in self.writer.leases.copy():
                self._enforce_outage_limit(lease, now)
        for run in self._runs.copy().values():
            lease = run.lease
            if lease.verdict is not None:
                run.stop(verdicts.error_of(lease.verdict))
            elif now > run.deadline:
                run.stop(verdicts.TIMED_OUT)
            if now > run.deadline + _STUCK_SECONDS and not lease.awaits_store:
                logger.error("Turn %s is stuck in a sink or in on_finish.", lease.record.id)
                lease.release(otherwise=verdicts.TIMED_OUT)

    def _enforce_outage_limit(self, lease: Lease, now: float) -> None:
        excess = now - max(self._outage_began, lease.renewed_at) - self._settings.outage_limit
        if excess > 0:  # Its readers are let go, but the store may yet get the turn.
            lease.decide(verdicts.unrecorded(verdicts.STORE_UNAVAILABLE))
        if excess > self._settings.ttl:
            self.writer.drop(lease)

    def _act_on_notices(self) -> None:
        notices = self._store.notices()
        for turn_id in notices.cancelled:
            if (run := self._runs.get(turn_id)) is not None:
                run.stop()
        if any(turn_id in self._runs for turn_id in notices.suspect):
            self.writer.renew_now()  # The store's clock has jumped, or it has lost our renewals.

    def _sweep(self) -> None:
        # After an outage, healthy producers need their time to renew.
        if reaped := self._store.sweep(self._settings.tick, reap=self._health.is_steady):
            self._on_reaped(reaped)

    def _purge(self) -> None:
        if self._store.purge():
            self._next_purge = time.monotonic() + _PURGE_STEP_SECONDS
        self._saw_it_empty = self._store.is_empty
