"""A turn from a URL, over as many connections as it takes."""

import logging
import random
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import suppress

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import Closing
from essessey_sync.errors import TransportError
from essessey_sync.message.joining import is_recovering, joined
from essessey_sync.message.wire import ERROR, PING, TERMINAL
from essessey_sync.sse.bad_response import BadResponse
from essessey_sync.sse.endpoint import Dropped, Endpoint
from essessey_sync.sse.parser import SSESource
from essessey_sync.sse.resumption import Resumption

logger = logging.getLogger(__name__)

_FIRST_DELAY = 0.05
_LONGEST_BACKOFF = 10.0
_PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})


class ResumingSource(Closing):
    """The source that `connect` returns. It has no thread, and any thread may close it."""

    wakes_on_close = True

    def __init__(
        self, endpoint: Endpoint, method: str, body: bytes | None, give_up_after: float
    ) -> None:
        self._endpoint = endpoint
        self._give_up_after = give_up_after
        self._resumption = Resumption(endpoint.first_event_id)
        self._closed = threading.Event()
        self._retry = 0.0  # What the server last asked for.
        self._failures = 0  # Since the last sign of life.
        self._deadline = 0.0
        try:
            self._events = joined(self._follow(self._open_first(method, body)))
        except BaseException:
            endpoint.close()
            raise

    @property
    def last_event_id(self) -> str:
        """The resume point as of the last event given, or `""`."""
        return self._resumption.last_event_id

    def __iter__(self) -> Iterator[Event]:
        return self._events

    def __next__(self) -> Event:
        return next(self._events)

    def close(self) -> None:
        """Hang up. The turn goes on at the server."""
        self._closed.set()
        self._endpoint.interrupt()
        with suppress(ValueError):  # Another thread is reading, and will clean up as it wakes.
            self._events.close()
            self._endpoint.close()

    def _open_first(self, method: str, body: bytes | None) -> Iterator[bytes] | None:
        try:
            return self._endpoint.open(method, body, self.last_event_id)
        except Dropped as drop:
            if not drop.reached:
                raise TransportError(f"Cannot connect to {self._endpoint}: {drop}") from drop
            if method != "GET":  # A GET could find the turn before the one that was asked for.
                raise TransportError(
                    f"The {method} to {self._endpoint} got no answer, and is not repeated "
                    f"because it may have started a turn: {drop}"
                ) from drop
            return self._reopen(drop)

    def _follow(self, chunks: Iterator[bytes] | None) -> Generator[Event, None, None]:
        try:
            while chunks is not None and not self._closed.is_set():
                resumption = self._resumption
                parser = SSESource(self._noting_heartbeats(chunks))
                cause: object = "the stream ended before the turn did"
                resumption.reconnected()
                try:
                    for event in parser:
                        if resumption.admit(event):
                            if event.event == ERROR and is_recovering(
                                event
                            ):  # The next part is another turn.
                                self._resumption = Resumption(resumption.last_event_id)
                                self._failures = 0
                                yield event
                                break
                            if event.event in TERMINAL:
                                self._endpoint.close()
                                yield event
                                return
                            if event.event != PING:
                                self._failures = 0
                            yield event
                except Dropped as drop:
                    cause = drop
                if parser.retry is not None:
                    self._retry = parser.retry
                chunks = self._reopen(cause)
        finally:
            self._endpoint.close()

    def _noting_heartbeats(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """A connection that lasts is a sign of life, though a slow tool leaves it no events."""
        lasting = time.monotonic() + min(_LONGEST_BACKOFF, self._give_up_after / 2)
        for chunk in chunks:
            if self._failures and time.monotonic() > lasting:
                self._failures = 0
            yield chunk

    def _reopen(self, cause: object) -> Iterator[bytes] | None:
        asked = self._retry
        while True:
            self._endpoint.hang_up()
            if self._closed.is_set() or self._closed.wait(self._delay(asked, cause)):
                return None
            try:
                return self._endpoint.open("GET", None, self.last_event_id)
            except Dropped as drop:
                cause, asked = drop, self._retry
            except BadResponse as refusal:
                if refusal.status not in _PASSING_STATUSES:
                    raise
                cause, asked = refusal, max(self._retry, refusal.retry_after or 0)

    def _delay(self, asked: float, cause: object) -> float:
        """Return how long to wait before the next try, or give up."""
        now = time.monotonic()
        if not self._failures:
            self._deadline = now + self._give_up_after
        left = self._deadline - now
        if left <= asked:
            wanted = f", and it asks for a wait of {asked:g} s" if left > 0 else ""
            raise TransportError(
                f"Gave up on {self._endpoint}: no progress within {self._give_up_after:g} s"
                f"{wanted}. The last cause: {cause}"
            )
        backoff = min(_FIRST_DELAY * 2 ** min(self._failures, 16), _LONGEST_BACKOFF)
        self._failures += 1
        logger.debug("Reconnecting to %s, try %d.", self._endpoint, self._failures)
        return min(max(asked, backoff) * random.uniform(1, 1.25), left)
