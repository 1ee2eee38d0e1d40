"""Calls `on_end` and `on_lost` until they have returned, for the turns of any process."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from essessey_sync.core.threads import start_thread
from essessey_sync.hub.settings import Settings
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.stores.turns import Debt, Duty, TurnRecord, TurnStore

logger = logging.getLogger(__name__)

Handler = Callable[[TurnRecord, TurnLog | None], object]
"""Does a duty for an ended turn. It is given the whole log if the store may not show it yet."""

_Key = tuple[str, Duty]

_MAX_THREADS = 16  # For each duty. Each may take one of the application's database connections.
_MAX_DELAY_SECONDS = 300.0


class Debts:
    """The store remembers what each turn is owed, and lends a debt to one process at a time.

    The keeper's thread calls `tend`, which does all the talking to the store. Each debt is paid
    on a thread of its own.
    """

    def __init__(
        self,
        store: TurnStore,
        settings: Settings,
        handlers: Mapping[Duty, Handler],
        wake_keeper: Callable[[], None],
    ) -> None:
        self._store = store
        self._settings = settings
        self._handlers = handlers
        self._wake_keeper = wake_keeper
        self._is_taking = True
        self._lock = threading.Lock()  # Guards the three below.
        self._running: set[_Key] = set()
        self._outcomes: dict[_Key, float | None] = {}  # The delay before a retry, or None if paid.
        self._threads: Counter[Duty] = Counter()
        # The keeper's own:
        self._next_look = self._next_renewal = 0.0

    @property
    def running(self) -> list[str]:
        """The ids of the turns for which a handler is running."""
        with self._lock:
            return [turn_id for turn_id, _ in self._running]

    @property
    def has_outcomes(self) -> bool:
        """Whether the store has yet to hear how a call went."""
        return bool(self._outcomes)

    def stop_taking(self) -> None:
        """Leave the debts that fall due from now on to other processes."""
        self._is_taking = False

    def clear(self) -> None:
        """Stop trying to report. The debts fall due again by themselves."""
        with self._lock:
            self._outcomes.clear()

    def look_now(self) -> None:
        self._next_look = 0

    def pay_now(self, record: TurnRecord, log: TurnLog) -> BaseException | None:
        """Call `on_end` on this thread for a turn that is ending here. Returns what it raised."""
        key: _Key = record.id, "on_end"
        with self._lock:
            self._running.add(key)
        try:
            return self._call("on_end", record, log)
        finally:
            with self._lock:
                self._running.discard(key)

    def report(self, key: _Key, is_paid: bool, attempt: int) -> None:
        delay = min(self._settings.sweep_interval * 2 ** min(attempt, 20), _MAX_DELAY_SECONDS)
        with self._lock:
            self._outcomes[key] = None if is_paid else delay
        self._wake_keeper()

    def tend(self) -> None:
        now, term = time.monotonic(), self._settings.lease_term
        with self._lock:
            outcomes = self._outcomes.copy()
            renewals = dict.fromkeys(self._running if now >= self._next_renewal else (), term)
        if outcomes or renewals:
            self._store.settle_debts({**renewals, **outcomes})
            with self._lock:
                self._outcomes = dict(self._outcomes.items() - outcomes.items())
        if now >= self._next_renewal:
            self._next_renewal = now + term / 4
        if self._handlers and self._is_taking and (outcomes or now >= self._next_look):
            self._next_look = now + self._settings.sweep_interval
            room = {duty: _MAX_THREADS - self._threads[duty] for duty in self._handlers}
            for debt in self._store.take_debts({d: n for d, n in room.items() if n > 0}, term):
                self._start(debt)

    def _start(self, debt: Debt) -> None:
        key = debt.turn.id, debt.duty
        with self._lock:
            if key in self._running:  # An outage kept us from renewing it.
                return
            # If there is no thread to be had, the debt just falls due again.
            start_thread("debt", partial(self._pay, key, debt))
            self._running.add(key)
            self._threads[debt.duty] += 1

    def _pay(self, key: _Key, debt: Debt) -> None:
        self.report(key, self._call(debt.duty, debt.turn, None) is None, debt.attempt)
        with self._lock:
            self._running.discard(key)
            self._threads[debt.duty] -= 1

    def _call(self, duty: Duty, record: TurnRecord, log: TurnLog | None) -> BaseException | None:
        try:
            self._handlers[duty](record, log)
        except BaseException as failure:
            logger.exception("%s failed for turn %s, and will be tried again.", duty, record.id)
            return failure
        return None
