"""A source as the body of an HTTP response."""

from collections.abc import Callable, Iterable, Iterator

from essessey_sync.core.event import Event
from essessey_sync.core.memory import SliceSource
from essessey_sync.core.protocols import Closing, WaitingSource, close_if_closable
from essessey_sync.message.reassemble import check_event
from essessey_sync.sse.framing import frame, frame_comment

HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache, no-store, no-transform",
    "X-Accel-Buffering": "no",  # Or nginx holds the whole stream back.
    "Content-Encoding": "identity",  # Makes GZipMiddleware and Flask-Compress pass it by.
}
HEARTBEAT_SECONDS = 15.0
HEARTBEAT = frame_comment("keep-alive")


class Body(Closing):
    """A WSGI body. It is a class, not a generator, so that `close()` works before it starts."""

    def __init__(self, source: Iterable[Event], heartbeat: float) -> None:
        self.source = SliceSource(source) if isinstance(source, list | tuple) else source
        self.heartbeat = heartbeat
        self.started = False
        self.detached = False
        self._closed = False
        self._also_close: list[Callable[[], object]] = []
        self._read = _reader(self.source)

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        # The first read does not wait, because servers send the headers with the first bytes.
        timeout = self.heartbeat if self.started else 0
        self.started = True
        if not self._closed and (chunk := self._read(timeout)) is not None:
            return chunk or HEARTBEAT
        close_if_closable(self.source)
        raise StopIteration

    def call_on_close(self, callback: Callable[[], object]) -> None:
        self._also_close.append(callback)

    def detach(self) -> Iterable[Event]:
        """Hand the source over to another writer. The body is then empty."""
        source, self.source, self.detached = self.source, (), True
        self._read = lambda timeout: None
        return source

    def close(self) -> None:
        """Close the source. Safe to repeat, and from another thread."""
        if not self._closed:
            self._closed = True
            try:
                close_if_closable(self.source)
            finally:
                while self._also_close:
                    self._also_close.pop()()


def _reader(source: Iterable[Event]) -> Callable[[float], bytes | None]:
    """Return a function that gives the next chunk, a heartbeat after its timeout, or None."""
    if isinstance(source, WaitingSource):
        read_ready = source.encoded(frame)

        def read_batch(timeout: float) -> bytes | None:
            try:
                return read_ready(timeout)
            except TimeoutError:
                return HEARTBEAT

        return read_batch

    events = iter(source)

    def read_one(timeout: float) -> bytes | None:
        if not timeout:  # A plain iterator cannot promise not to wait.
            return HEARTBEAT
        event = next(events, None)
        try:
            return None if event is None else frame(event)
        except AttributeError:
            check_event(event)
            raise

    return read_one


def body(source: Iterable[Event], *, heartbeat: float = HEARTBEAT_SECONDS) -> Body:
    """Return the SSE body of `source`, which it closes at the end.

    The first bytes come at once, and all the events that are ready make one chunk. A source that
    can wait with a timeout also gets a comment line after each `heartbeat` seconds of quiet.
    """
    if heartbeat <= 0:
        raise ValueError("heartbeat must be a positive number of seconds.")
    return Body(source, heartbeat)
