"""WebSocket frames to events."""

import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import BATCH_LIMIT, WaitingSource, close_if_closable
from essessey_sync.core.queue import EventQueue
from essessey_sync.core.threads import start_thread
from essessey_sync.errors import SinkClosed, TransportError
from essessey_sync.message.wire import TERMINAL
from essessey_sync.ws.envelope import unwrap
from essessey_sync.ws.sink import ASYNC_CONNECTION

_NORMAL_CLOSURE = 1000


class WebSocketSource(WaitingSource):
    """One turn from `conn`, which has a blocking `receive()` or `recv()`, or is such a function.

    It ends at the terminal event, leaving later frames unread, or at a normal close. Any other
    close is a `TransportError`. The first read starts a daemon thread, which ends with it.
    """

    def __init__(self, conn: Any, *, maxsize: int = 1024) -> None:
        receive = getattr(conn, "receive", None) or getattr(conn, "recv", conn)
        if not callable(receive):
            raise TypeError(
                f"Expected a WebSocket with receive() or recv(), not {type(conn).__name__}."
            )
        if inspect.iscoroutinefunction(receive):
            raise TypeError(ASYNC_CONNECTION)
        self.last_event_id: str | None = None
        """The id of the last event given that had one: where to resume."""
        self._conn = conn
        self._receive: Callable[[], str | bytes | None] = receive
        self._queue = EventQueue(maxsize)
        self._first_read = threading.Lock()  # Taken for good by whoever starts the thread.

    def get_batch(self, timeout: float | None = None, limit: int = BATCH_LIMIT) -> list[Event]:
        if self._first_read.acquire(blocking=False):
            start_thread("ws", self._run)
        events = self._queue.get_batch(timeout, limit)
        for event in reversed(events):
            if event.id is not None:
                self.last_event_id = event.id
                break
        return events

    def close(self) -> None:
        """Close the connection too."""
        self._first_read.acquire(blocking=False)
        self._queue.close()
        with suppress(Exception):  # simple-websocket raises if it is closed already.
            close_if_closable(self._conn)

    def _run(self) -> None:
        try:
            while frame := self._receive():  # Some clients report the end as None or "".
                event = unwrap(frame)
                self._queue.emit(event)
                if event.event in TERMINAL:
                    break
        except SinkClosed:
            pass
        except Exception as failure:
            self._queue.close(_as_error(failure))
        finally:
            self._queue.close()


def _as_error(failure: Exception) -> Exception | None:
    """Return None for a normal close. Each library has its own exception for one."""
    if isinstance(failure, TransportError):
        return failure
    if hasattr(failure, "rcvd"):  # websockets
        code = getattr(failure.rcvd, "code", None)
    else:  # simple-websocket
        code = getattr(failure, "reason", None)
    if code == _NORMAL_CLOSURE:
        return None
    error = TransportError(f"The WebSocket ended early: {str(failure) or type(failure).__name__}")
    error.__cause__ = failure
    return error
