"""What a hub needs from the framework that it runs in."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple


class Request(NamedTuple):
    """What the hub and the HTTP layer ask of a request."""

    method: str
    last_event_id: str | None
    from_event_source: bool
    has_sibling_workers: bool
    started: set[str]  # The ids of the turns that this request has created.


class Host:
    """The defaults, for a hub outside any framework."""

    def context(self) -> AbstractContextManager[object]:
        """Return what to enter, on any thread, around a producer, a tool or a callback.

        It may take along some of the calling thread's state, such as its language.
        """
        return nullcontext()

    def request(self) -> Request | None:
        """Return the request that this thread is serving, if any."""
        return None

    def is_in_transaction(self) -> bool:
        return False

    def after_commit(self, committed: Callable[[], None], rolled_back: Callable[[], None]) -> bool:
        """If this thread is in a transaction, call one of the two at its end, and return True."""
        return False
