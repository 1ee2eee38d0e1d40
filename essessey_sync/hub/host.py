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


class Host:
    """The defaults, for a hub outside any framework."""

    def context(self) -> AbstractContextManager[object]:
        """Return what to enter around a producer, a tool or a callback."""
        return nullcontext()

    def request(self) -> Request | None:
        """Return the request that this thread is serving, if any."""
        return None

    def when_ready(self, start: Callable[[], None], give_up: Callable[[], None]) -> None:
        """Call `start` once a new thread would see what this one has done, or else `give_up`."""
        start()
