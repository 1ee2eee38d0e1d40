"""The turns that this process has created and nobody has claimed yet."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from essessey_sync.errors import StoreUnavailable
from essessey_sync.hub.settings import Settings
from essessey_sync.message.parsed import ErrorInfo
from essessey_sync.stores.turns import TurnStore

_MAX_ABANDONED = 1000  # In a long outage the older ones are left to lapse.

EndUnclaimed = Callable[[str, ErrorInfo, str], object]
"""Claims a turn by its id as a holder, and fails it. Returns None if it cannot be claimed."""


@dataclass
class _Reservation:
    deadline: float  # For a claim.
    renewed_at: float
    preparers: int = 1
    # Guards `preparers`, and keeps a renewal from overtaking the write of the whole time.
    lock: threading.Lock = field(default_factory=threading.Lock)


class _Abandoned(NamedTuple):
    turn_id: str
    error: ErrorInfo
    holder: str
    last_try_at: float | None = None


class Reservations:
    """Sees to it that a start which went wrong does not keep its stream for `claim_timeout`.

    While the application still prepares a turn, in a `with` block, a transaction or `enqueue`, the
    turn has only a lease, which we renew. It gets the whole `claim_timeout` once that is over.
    The keeper's thread calls `tend`, and any thread the rest.
    """

    def __init__(self, store: TurnStore, settings: Settings, end_unclaimed: EndUnclaimed) -> None:
        self._store = store
        self._settings = settings
        self._end_unclaimed = end_unclaimed
        self._open: dict[str, _Reservation] = {}
        self._abandoned: deque[_Abandoned] = deque(maxlen=_MAX_ABANDONED)

    def __bool__(self) -> bool:
        return bool(self._open or self._abandoned)

    def add(self, turn_id: str, claim_timeout: float) -> None:
        """The caller is preparing the turn, until it calls `end_preparing`."""
        now = time.monotonic()
        self._open[turn_id] = _Reservation(now + claim_timeout, now)

    def discard(self, turn_id: str) -> None:
        self._open.pop(turn_id, None)

    def begin_preparing(self, turn_id: str) -> None:
        if (reservation := self._open.get(turn_id)) is not None:
            with reservation.lock:
                reservation.preparers += 1

    def end_preparing(self, turn_id: str, *, at_once: bool = True) -> None:
        if (reservation := self._open.get(turn_id)) is not None:
            with reservation.lock:
                reservation.preparers -= 1
            if at_once:
                with suppress(StoreUnavailable):  # `tend` tries again.
                    self._tend_one(turn_id, reservation)

    def abandon(self, turn_id: str, error: ErrorInfo, holder: str) -> None:
        """Fail the turn as soon as the store answers, if it has that turn at all."""
        self.discard(turn_id)
        self._abandoned.append(_Abandoned(turn_id, error, holder))

    def is_abandoned(self, turn_id: str) -> bool:
        return any(turn.turn_id == turn_id for turn in self._abandoned.copy())

    def hand_over(self) -> None:
        """Have `tend` give every turn its whole time, because this process is leaving."""
        for reservation in self._open.copy().values():
            reservation.preparers = 0

    def clear(self) -> None:
        self._open.clear()
        self._abandoned.clear()

    def tend(self) -> None:
        for turn_id, reservation in self._open.copy().items():
            self._tend_one(turn_id, reservation)
        for turn in self._abandoned.copy():
            again = self._try_to_end(turn)
            with suppress(ValueError):  # Newer ones have pushed it out.
                self._abandoned.remove(turn)
            if again is not None:
                self._abandoned.append(again)

    def _tend_one(self, turn_id: str, reservation: _Reservation) -> None:
        with reservation.lock:
            now, term = time.monotonic(), self._settings.lease_term
            left = reservation.deadline - now
            if reservation.preparers > 0 and left > term and turn_id in self._open:
                if now - reservation.renewed_at < term / 4:
                    return
                if self._store.claim(turn_id, "", term) is not None:
                    reservation.renewed_at = now
                    return
            elif left > 0:
                self._store.claim(turn_id, "", left)
            self.discard(turn_id)

    def _try_to_end(self, turn: _Abandoned) -> _Abandoned | None:
        """Return the turn if it needs a second try: a stalled server may create it only now."""
        now = time.monotonic()
        if turn.last_try_at is not None and now < turn.last_try_at:
            return turn
        is_ending = self._end_unclaimed(turn.turn_id, turn.error, turn.holder) is not None
        if is_ending or turn.last_try_at is not None:
            return None
        return turn._replace(last_try_at=now + self._settings.sweep_interval)
