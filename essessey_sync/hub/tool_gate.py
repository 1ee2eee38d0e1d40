"""What must be true before a hub's turn starts a tool, so that no tool ever runs twice."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from weakref import WeakMethod

from essessey_sync.errors import TurnCancelled
from essessey_sync.hub.replica import Replica
from essessey_sync.hub.replicator import Replicator
from essessey_sync.message.publisher import ToolGuard

_UserCode = Callable[[str], AbstractContextManager[None]]
"""Counts a thread against `max_turns` for as long as it is entered."""


class ToolGate(ToolGuard):
    """The producer's and the tools' threads pass through it. A worker that stops closes it."""

    def __init__(
        self,
        replica: Replica,
        replicator: Replicator,
        user_code: WeakMethod[_UserCode],
        *,
        has_successor: bool,
    ) -> None:
        """`has_successor` says that another process continues the message if this turn is lost."""
        self._user_code = user_code  # Weak, or the turn would wait for a garbage collection.
        self._has_successor = has_successor
        self._replica = replica
        self._replicator = replicator
        self._changed = threading.Condition()  # Guards the four below.
        self._rounds = 0  # That have entered.
        self._is_closed = False
        self._is_stopped = False
        self._waiting_rounds = 0  # Of those, the ones that wait for the turn's end, for good.

    @property
    def is_in_use(self) -> bool:
        return self._rounds > self._waiting_rounds

    @property
    def is_waited_at(self) -> bool:
        """Whether the producer wants to start tools, and can do nothing until it is stopped."""
        return self._waiting_rounds > 0

    def close(self) -> None:
        """Let no more rounds start their tools."""
        with self._changed:
            self._is_closed = True

    def stop(self) -> None:
        """The turn is ending, so whoever waits here gets `TurnCancelled`."""
        with self._changed:
            self._is_closed = self._is_stopped = True
            self._changed.notify_all()

    @contextmanager
    def round(self) -> Iterator[bool]:
        with self._changed:
            may_start = not self._is_closed
            self._rounds += 1
        try:
            yield may_start
        finally:
            with self._changed:
                self._rounds -= 1

    def hand_over(self) -> None:
        with self._changed:
            self._waiting_rounds += 1
            self._changed.wait_for(lambda: self._is_stopped)
        raise TurnCancelled("The turn was stopped.")

    def store_calls(self) -> None:
        replica, length = self._replica, self._replica.log.published
        self._replicator.wait_until(replica, length, lambda: self._is_stopped)

    def tool(self) -> AbstractContextManager[None]:
        # After a freeze or a long outage, another process may have the message by now.
        until = time.monotonic() + (math.inf if self._has_successor else 0)
        self._replicator.confirm_lease(self._replica, until, lambda: self._is_stopped)
        user_code = self._user_code()
        if user_code is None or self._replica.is_refused or self._is_stopped:
            raise TurnCancelled("The turn was stopped.")
        return user_code("tool")
