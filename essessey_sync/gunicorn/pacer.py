"""When a token is written at once, and when it is left to the pump."""

import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from essessey_sync.core.rounds import pause_after

_BURST_SECONDS = 0.0005
_POLLED_SECONDS = 0.5  # Then all go back to being watched, so that the quiet ones drop out.


class Paced(Protocol):
    def has_undelivered(self) -> bool: ...

    def deliver(self, *, watch: bool) -> None: ...


class Pacer:
    """On a quiet worker, the thread that makes an event writes it, which wakes no other thread.

    An event that comes hard on another is left to the pump, which then finds several ready. From
    about a thousand events a second, the pump polls the active turns in rounds up to 10 ms apart.
    Their producers then only append, and writes made back to back cost half as much as the same
    writes made from cold.
    """

    def __init__(
        self, wake_pump: Callable[[], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock = clock
        self._busy_until = 0.0
        self._wake_pump = wake_pump
        self._deferred: deque[Paced] = deque()
        self._gathering = False  # The pump is coming anyway.
        # The pump's own:
        self._polled: dict[Paced, None] = {}
        self._next_round = self._polled_until = 0.0

    def is_busy(self) -> bool:
        """Whether an event that comes now is to be deferred."""
        return self._clock() < self._busy_until

    def wrote(self) -> None:
        if not self._gathering:
            self._busy_until = self._clock() + _BURST_SECONDS

    def defer(self, turn: Paced) -> None:
        self._deferred.append(turn)
        if not self._gathering:
            self._wake_pump()

    def run_round(self) -> float | None:
        """Deliver if it is time, on the pump's thread. Returns how soon to be called again."""
        now = self._clock()
        if now < self._next_round:
            return self._next_round - now
        self._gathering = False  # Before the count, so that a later `defer` wakes the pump.
        for _ in range(len(self._deferred)):
            self._polled[self._deferred.popleft()] = None
        active = [turn for turn in self._polled if turn.has_undelivered()]
        # Even one turn gets a pause, or its producer and the pump could take turns at each event.
        wait = pause_after(len(active)) or (_BURST_SECONDS if active else 0.0)
        self._gathering = wait > 0
        if self._gathering and now < self._polled_until:
            for turn in active:
                turn.deliver(watch=False)
        else:
            self._polled_until = now + _POLLED_SECONDS
            polled, self._polled = self._polled, {}
            for turn in polled:
                turn.deliver(watch=True)
        if not self._gathering:
            return None
        self._next_round = self._busy_until = self._clock() + wait
        return wait
