"""One taken-over WebSocket."""

import math
from time import monotonic

from essessey_sync.gunicorn.reader_socket import BEHIND, DONE, LIVE, ReaderSocket
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.settings import Settings
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.ws.frames import text_frame
from essessey_sync.ws.protocol import State
from essessey_sync.wsgi import close_codes
from essessey_sync.wsgi.request import WebSocket

# For a WebSocket that is only told why there is nothing to read.
_NO_CURSOR = Cursor(None, 0, Settings(), lambda cursor, log: None)
_NO_LOG = TurnLog("none")


class ReaderWebSocket(ReaderSocket):
    """The protocol's frames are queued behind `_unsent`, which always ends between two frames."""

    __slots__ = ("_farewell", "_protocol")

    def __init__(self, fd: int, websocket: WebSocket) -> None:
        cursor = websocket.cursor or _NO_CURSOR
        super().__init__(fd, False, cursor, cursor.log or _NO_LOG, text_frame)
        self._protocol = websocket.protocol
        self._farewell = websocket.farewell
        self._unsent = websocket.acceptance

    @property
    def heartbeat(self) -> float:
        return math.inf  # The protocol pings instead.

    @property
    def stall_timeout(self) -> float:
        return self._protocol.limits.timeout

    @property
    def due(self) -> float:
        return math.inf if self.state is DONE else self._protocol.due

    def begin(self) -> None:
        self._send(self._protocol.tick(monotonic()))

    def tick(self, now: float) -> None:
        if self.state is not DONE:
            self._send(self._protocol.tick(now))

    def _on_input(self, data: bytes) -> bool:
        if self._ending:
            return super()._on_input(data)
        self._send(self._protocol.receive(data, monotonic()))
        return True

    def _send(self, data: bytes) -> None:
        if self._protocol.state is State.CLOSED:
            self._ending = True
            self.cursor.close()
        self._unsent += data
        if self.state is LIVE and (self._unsent or self._ending):
            self.write(self.log.events.length)
            if self.state is BEHIND and not self._unsent:  # Only for having had a leftover.
                self.write(self.log.events.length)

    def _last_bytes(self) -> bytes:
        if self._protocol.state is not State.OPEN:
            return b""
        return self._protocol.finish(self._farewell(self.cursor, self.log), monotonic())

    def _on_failure(self, error: Exception) -> None:
        if isinstance(error, OSError):
            super()._on_failure(error)
        else:
            self.cursor.close()
            self._unsent = self._protocol.finish(close_codes.after_error(error), monotonic())
