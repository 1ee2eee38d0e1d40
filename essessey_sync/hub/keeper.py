"""The thread that writes to the store and keeps the time for a process's turns."""

import logging
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from essessey_sync.hub import verdicts
from essessey_sync.hub.health import Health
from essessey_sync.hub.run import Run, start_thread
from essessey_sync.hub.settings import Settings
from essessey_sync.hub.writer import Writer
from essessey_sync.stores.turns import TurnRecord, TurnStore

logger = logging.getLogger(__name__)

_CANCEL_POLL_SECONDS = 0.1
_MAX_RETRY_SECONDS = 0.2
_MAX_PURGE_SECONDS = 30.0
_STUCK_SECONDS = 60.0  # How long past its time limit a turn may take to end.


class Keeper:
    """Flushes, renews leases, passes on cancels, enforces limits, and reaps others' dead turns.

    Any use of the hub starts the thread. It ends when the hub is closed, or when a store that no
    other process shares is empty. It runs no user code. A forked child gets a new keeper.
    """

    def __init__(
        self,
        store: TurnStore,
        settings: Settings,
        health: Health,
        runs: dict[str, Run],
        on_reaped: Callable[[list[TurnRecord]], None],
    ) -> None:
        self._store = store
        self._settings = settings
        self._health = health
        self._runs = runs
        self._on_reaped = on_reaped
        self._signals: SimpleQueue[None] = SimpleQueue()
        self.writer = Writer(store, settings, lambda: self._signals.put(None))
        self._lock = threading.Lock()  # Guards the three below.
        self._thread: threading.Thread | None = None
        self._wanted = False  # The hub was used since the thread last thought of ending.
        self._closed = False
        self._next_check = self._next_sweep = self._next_purge = 0.0
        self._store_is_empty = False

    def ensure_running(self) -> None:
        with self._lock:
            self._wanted = True
            if self._thread is None and not self._closed:
                self._thread = start_thread("keeper", self._loop)

    def close(self, timeout: float) -> None:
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
                next_chore = self._next_check if self.writer.leases else self._next_sweep
                pause = next_chore - time.monotonic()
            try:
                self._signals.get(timeout=max(0, pause))
                while not self._signals.empty():
                    self._signals.get()
            except Empty:
                pass

    def _time_to_end(self) -> bool:
        if not (self._closed or self._store_is_empty):
            return False
        with self._lock:
            self._store_is_empty = False
            if self._closed or not (self._wanted or self._runs):
                self._thread = None
            return self._thread is None

    def _write(self) -> float | None:
        """Flush, and return how long to gather before the next flush, or None if idle."""
        self.writer.lingering = True
        try:
            wrote = self.writer.flush()
        except Exception as error:
            self._health.failed("write", error)
            return min(_MAX_RETRY_SECONDS, self._settings.tick / 4)
        if wrote or not self.writer.leases:
            self._health.worked("write")
        if wrote:
            return 0 if self.writer.behind else min(self._store.linger, self._settings.tick)
        self.writer.lingering = False
        return 0 if self.writer.has_work else None

    def _do_chores(self) -> None:
        now, settings = time.monotonic(), self._settings
        if now >= self._next_check and (self._runs or self.writer.leases):
            self._next_check = now + min(_CANCEL_POLL_SECONDS, settings.tick)
            self._check_runs(now)
            self._attempt("cancels", self._pass_on_cancels)
        if now >= self._next_sweep:
            self._next_sweep = now + settings.tick
            self._attempt("sweep", self._sweep)
        if now >= self._next_purge:
            self._next_purge = now + min(settings.ttl / 2, _MAX_PURGE_SECONDS)
            self._attempt("purge", self._purge)

    def _attempt(self, activity: str, chore: Callable[[], None]) -> None:
        if activity != "sweep" and self._health.failing_for("write"):
            return  # Each try can take a timeout, and the writes need the time more.
        try:
            chore()
        except Exception as error:
            self._health.failed(activity, error)
        else:
            self._health.worked(activity)

    def _check_runs(self, now: float) -> None:
        outage = self._health.failing_for("write")
        for run in self._runs.copy().values():
            if outage > self._settings.outage_limit:
                run.lease.decide(verdicts.unrecorded(verdicts.STORE_UNAVAILABLE))
            if run.lease.verdict is not None:
                run.stop(verdicts.error_of(run.lease.verdict))
            elif now > run.deadline:
                run.stop(verdicts.TIMED_OUT)
            if now > run.deadline + _STUCK_SECONDS and not (outage and run.lease.finished):
                logger.error("Turn %s is stuck in a sink or in on_finish.", run.lease.record.id)
                self.writer.drop(run.lease)
                run.abandon(verdicts.TIMED_OUT)
        if outage > self._settings.outage_limit + self._settings.ttl:
            for lease in self.writer.leases.copy():
                self.writer.drop(lease)

    def _pass_on_cancels(self) -> None:
        for turn_id in self._store.cancel_requests():
            if (run := self._runs.get(turn_id)) is not None:
                run.stop()

    def _sweep(self) -> None:
        # After an outage, healthy producers need their time to renew.
        reap = self._health.since_last_failure() > self._settings.lease
        if reaped := self._store.sweep(self._settings.tick, reap=reap):
            self._on_reaped(reaped)

    def _purge(self) -> None:
        self._wanted = False
        self._store_is_empty = not self._store.purge()
