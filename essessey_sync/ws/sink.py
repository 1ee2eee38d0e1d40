"""Events to WebSocket frames."""

import inspect
import threading
from typing import Protocol

from essessey_sync.core.event import Event
from essessey_sync.ws.envelope import wrap

ASYNC_CONNECTION = (
    "This WebSocket is async. Use a blocking one: simple-websocket, flask-sock or websockets.sync."
)


class Sends(Protocol):
    def send(self, text: str, /) -> object: ...


class WebSocketSink:
    """Sends each event as one text frame. `conn` needs only a blocking `send(text)`."""

    def __init__(self, conn: Sends) -> None:
        if not callable(getattr(conn, "send", None)):
            raise TypeError(f"Expected a WebSocket with send(), not {type(conn).__name__}.")
        if inspect.iscoroutinefunction(conn.send):
            raise TypeError(ASYNC_CONNECTION)
        self._send = conn.send
        self._lock = threading.Lock()  # Keeps frames whole: simple-websocket has no lock.

    def emit(self, event: Event) -> None:
        text = wrap(event)
        with self._lock:
            result = self._send(text)
        if result is not None and inspect.iscoroutine(result):
            result.close()
            raise TypeError(ASYNC_CONNECTION)
