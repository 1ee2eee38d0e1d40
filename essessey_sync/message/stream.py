"""A turn carried twice: as live typed events, and as the settled result.

The first call that succeeds fixes the mode. Reading an event keeps all events until they are read;
`result()` lets them go. A call holds its mode while it waits, and gives it back if it times out.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Literal, Self

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import Closing, close_if_closable
from essessey_sync.core.threads import start_thread
from essessey_sync.errors import InvalidStreamEvent, ReadError, SinkClosed
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.parsed import ErrorInfo, ParsedStream, Usage
from essessey_sync.message.reassemble import check_event, settled, source_error
from essessey_sync.message.replay import Replay, Revision
from essessey_sync.message.typed_events import DoneEvent, ErrorEvent, TypedEvent, typed_event

_Mode = Literal["events", "result"]
_CUT_OFF = ErrorInfo("truncated", "The stream does not hold a whole turn.")


class Stream(Closing):
    """A sink that never makes its producer wait, and an iterator of typed events."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards everything below, but for pops of `_unread`.
        self._readable = threading.Condition(self._lock)
        self._settled = threading.Condition(self._lock)
        self._turn = Accumulator(strict=True)
        self._replay = Replay()
        self._unread: deque[TypedEvent] = deque()
        self._mode: _Mode | None = None
        self._waiting: list[_Mode] = []  # The modes of the calls under way, oldest first.
        self._message: ParsedStream | None = None  # Set when the turn settles.
        self._cause: BaseException | None = None
        self._closed = False
        self._source: object = None

    @classmethod
    def from_source(cls, source: Iterable[Event]) -> Self:
        """Read `source` on a daemon thread, which closes it and ends when the turn settles."""
        stream = cls()
        stream._source = source
        start_thread("stream", partial(stream._pump, source, iter(source)))
        return stream

    # The producer's side

    def emit(self, event: Event) -> None:
        """Take an event. Those after the ending are ignored, and after `close()` refused."""
        with self._lock:
            if self._closed:
                raise SinkClosed("The stream is closed.")
            if self._message is not None:
                return
            try:
                changes = self._turn.feed(event)
            except InvalidStreamEvent as invalid:
                self._settle(invalid)
                return
            if self._turn.ended:
                self._settle()
            elif self._mode != "result":
                replay = self._replay
                replay.steps.append(event)
                for change in changes:
                    if typed := typed_event(change, (replay, len(replay.steps))):
                        self._unread.append(typed)
                        if self._waiting:
                            self._readable.notify_all()

    def publish_partial(
        self,
        *,
        usage: Usage | Mapping[str, int] | None = None,
        stop_reason: str | None = None,
        model: str | None = None,
    ) -> None:
        """Set these in the snapshot, with no event. What later events say replaces them."""
        counts = usage if usage is None or isinstance(usage, Usage) else Usage(**usage)
        given = {"usage": counts, "stop_reason": stop_reason, "model": model}
        revision = Revision({name: value for name, value in given.items() if value is not None})
        with self._lock:
            if self._message is None:
                revision.apply(self._turn)
                if self._mode != "result":
                    self._replay.steps.append(revision)

    def close(self) -> None:
        """Take no more events. A turn that has not ended settles as cut off."""
        with self._lock:
            self._closed = True
            self._settle()
        if getattr(self._source, "wakes_on_close", False):  # Any other is closed by its thread.
            close_if_closable(self._source)

    # The reader's side

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TypedEvent:
        event = self.next()
        if event is None:
            raise StopIteration
        return event

    def next(self, timeout: float | None = None) -> TypedEvent | None:
        """Return the next event, or None after the last. Raises TimeoutError."""
        while True:
            if self._mode == "events":
                try:  # Without the lock, for which a busy producer and reader would compete.
                    return self._unread.popleft()
                except IndexError:
                    pass
            with self._lock:
                if self._leading_mode("events") == "result":
                    return None
                self._wait("events", self._readable, lambda: self._unread or self._message, timeout)
                try:
                    return self._unread.popleft()
                except IndexError:  # The end, unless another reader was quicker.
                    if self._message is not None:
                        return None

    def result(self, timeout: float | None = None) -> ParsedStream:
        """Wait for the turn, and return it if it completed or was cancelled.

        Raises `TurnFailed`, `InvalidStreamEvent`, `StreamClosedBeforeTerminal` or TimeoutError.
        """
        with self._lock:
            self._wait("result", self._settled, lambda: self._message, timeout)
            message, cause = self._message, self._cause
        assert message is not None
        if isinstance(cause, InvalidStreamEvent):
            raise InvalidStreamEvent(str(cause), message)
        try:
            return settled(message)
        except ReadError as error:
            raise error from cause

    def snapshot(self) -> ParsedStream:
        """Return the turn so far. It never waits, and claims no mode."""
        with self._lock:
            return self._message or self._turn.snapshot()

    def _pump(self, source: object, events: Iterable[Event]) -> None:
        cause = None
        try:
            for event in events:
                check_event(event)
                self.emit(event)
                if self._message is not None:
                    break
        except Exception as failure:
            cause = failure
        finally:
            with self._lock:
                self._settle(cause)
            close_if_closable(source)

    # The rest needs the lock held.

    def _leading_mode(self, mine: _Mode) -> _Mode:
        return self._mode or (self._waiting[0] if self._waiting else mine)

    def _wait(
        self,
        mode: _Mode,
        changed: threading.Condition,
        ready: Callable[[], object],
        timeout: float | None,
    ) -> None:
        if timeout is None or timeout > 0:  # A poll must not fix the mode, even briefly.
            self._waiting.append(mode)
            try:
                if timeout is None and self._waiting[0] == mode:  # No timeout can undo it.
                    self._claim(mode)
                if changed.wait_for(lambda: bool(ready()), timeout):
                    self._claim(self._waiting[0])
                    return
            finally:
                self._waiting.remove(mode)
        if not ready():
            what = "No event came" if mode == "events" else "The turn did not end"
            raise TimeoutError(f"{what} within {timeout} s.")

    def _claim(self, mode: _Mode) -> None:
        if self._mode is None:
            self._mode = mode
            if mode == "result":
                self._unread.clear()
                self._replay = Replay()

    def _settle(self, cause: BaseException | None = None) -> None:
        if self._message is not None:
            return
        self._turn.truncate(None if cause is None else source_error(cause))
        self._cause = cause
        message = self._message = self._turn.snapshot()
        if self._mode != "result":
            if message.status in ("completed", "cancelled"):
                self._unread.append(DoneEvent(message))
            else:
                self._unread.append(ErrorEvent(message, message.error or _CUT_OFF))
        self._readable.notify_all()
        self._settled.notify_all()
