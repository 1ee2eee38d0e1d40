"""The thread that does a hub's chores in the store."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from essessey_sync.core.threads import Service
from essessey_sync.errors import StoreUnavailable
from essessey_sync.hub.debts import Debts
from essessey_sync.hub.health import Health
from essessey_sync.hub.settings import Settings
from essessey_sync.stores.turns import TurnStore

logger = logging.getLogger(__name__)

_OFTEN_SECONDS = 0.1
_MIN_PURGE_SECONDS, _MAX_PURGE_SECONDS = 0.5, 30.0
_STEP_SECONDS = 0.05  # Lets other processes write between the steps of a long chore.


class Chores(NamedTuple):
    """What the rest of the hub wants done."""

    is_active: Callable[[], bool]
    while_active: Sequence[Callable[[], None]]  # Ten times a second.
    each_second: Sequence[Callable[[], None]]


@dataclass
class _Chore:
    do: Callable[[], bool | None]  # Returns True if there is more to do at once.
    interval: float
    due: float = 0.0
    is_tidying: bool = False  # Its failure says nothing of whether producers can renew.


class Keeper:
    """Reaps dead turns, tends their debts, tidies the store, and does the hub's other chores.

    Any use of the hub starts the thread, and it runs no user code. Once the process has no turns,
    it ends if the hub is closed, or if a store that no other process shares is empty.
    """

    def __init__(
        self,
        store: TurnStore,
        settings: Settings,
        health: Health,
        debts: Debts,
        has_turns: Callable[[], bool],
        chores: Chores,
    ) -> None:
        self.service = Service("keeper", self._step, self._is_needed)
        self._store = store
        self._settings = settings
        self._health = health
        self._other_failures = Health(settings.lease)  # Logged as seldom, and reaping goes on.
        self._debts = debts
        self._has_turns = has_turns
        self._is_active = chores.is_active
        self._is_closed = False
        often = min(_OFTEN_SECONDS, settings.sweep_interval)
        self._while_active = [_Chore(chore, often) for chore in chores.while_active]
        purge_interval = min(max(settings.ttl / 2, _MIN_PURGE_SECONDS), _MAX_PURGE_SECONDS)
        self._always = [
            _Chore(self._sweep, settings.sweep_interval),
            *(_Chore(chore, 1.0) for chore in chores.each_second),
            _Chore(store.compact, 1.0, is_tidying=True),
            _Chore(store.purge, purge_interval, is_tidying=True),
        ]

    def close(self, timeout: float) -> None:
        self._is_closed = True
        self.service.join(timeout)

    def _is_needed(self) -> bool:
        # In this order: whoever has just stopped starting a turn has left it in the store.
        return self._has_turns() or not (self._is_closed or self._store.is_empty)

    def _step(self) -> float:
        chores = (self._while_active if self._is_active() else []) + self._always
        for chore in chores:
            if time.monotonic() >= chore.due:
                has_more = self._attempt(chore.do, is_tidying=chore.is_tidying)
                chore.due = time.monotonic() + (_STEP_SECONDS if has_more else chore.interval)
        self._attempt(self._debts.tend)
        return min(chore.due for chore in chores) - time.monotonic()

    def _attempt(
        self, chore: Callable[[], bool | None], *, is_tidying: bool = False
    ) -> bool | None:
        try:
            return chore()
        except Exception as error:
            is_outage = isinstance(error, StoreUnavailable) and not is_tidying
            (self._health if is_outage else self._other_failures).failed(error)
            return False

    def _sweep(self) -> None:
        # After an outage, healthy producers need their time to renew.
        if reaped := self._store.sweep(self._settings.sweep_interval, reap=self._health.is_steady):
            logger.warning("Ended %d turns whose producer was lost or never came.", reaped)
            self._debts.look_now()
