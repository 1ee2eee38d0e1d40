"""The server's end of an open WebSocket that only sends. It does no I/O and reads no clock.

Each method returns the bytes to send, between two of the caller's frames. The rules that it keeps:

- It pings every `heartbeat` seconds, and gives up on a client that takes `timeout` to answer.
- A client's messages are discarded, up to `max_client_bytes` between two pings.
- It closes only once the client has answered a ping, and until then pings often.
  simple-websocket's client sits on frames that came with the handshake until more bytes come.
- After its own close it stays for the client's. Leaving earlier would turn the client's next ping
  or pong into a reset, which wipes what it has not yet read.
"""

import math
from enum import Enum, auto
from typing import NamedTuple

from essessey_sync.ws.frames import CLOSE, PING, PONG, BadFrame, ControlReader, frame

_FIRST_PING_SECONDS = 0.05
_PING = frame(PING)


class Close(NamedTuple):
    code: int
    reason: str = ""


_BAD_FRAME = Close(1002, "bad_frame")
_TOO_MUCH_DATA = Close(1009, "too_much_data")


class Limits(NamedTuple):
    heartbeat: float
    timeout: float
    max_client_bytes: int


class State(Enum):
    OPEN = auto()  # Only now may the caller send frames of its own.
    FINISHED = auto()  # Our close waits for the first pong.
    CLOSING = auto()  # Our close waits for the client's.
    CLOSED = auto()  # The caller sends what it has been given, and hangs up.


class ServerProtocol:
    __slots__ = (
        "_close",
        "_gives_up_at",
        "_has_answered",
        "_next_ping",
        "_opened_at",
        "_reader",
        "_received",
        "limits",
        "state",
    )

    def __init__(self, limits: Limits, now: float) -> None:
        self.limits = limits
        self.state = State.OPEN
        self._reader = ControlReader()
        self._received = 0  # Since the last ping.
        self._has_answered = False
        self._opened_at = self._next_ping = now
        self._gives_up_at = math.inf
        self._close = b""

    @property
    def due(self) -> float:
        """When to call `tick` next."""
        return math.inf if self.state is State.CLOSED else min(self._next_ping, self._gives_up_at)

    def tick(self, now: float) -> bytes:
        if now >= self._gives_up_at:
            self.state = State.CLOSED
        if now < self._next_ping or self.state is State.CLOSED:
            return b""
        pause = self.limits.heartbeat
        if not self._has_answered:
            pause = min(pause, max(_FIRST_PING_SECONDS, now - self._opened_at))
        self._next_ping, self._received = now + pause, 0
        self._gives_up_at = min(self._gives_up_at, now + self.limits.timeout)
        return _PING

    def receive(self, data: bytes, now: float) -> bytes:
        self._received += len(data)
        if self._received > self.limits.max_client_bytes:
            return self.abort(_TOO_MUCH_DATA)
        replies = b""
        try:
            for opcode, payload in self._reader.feed(data):
                replies += self._on_control(opcode, payload, now)
        except BadFrame:
            replies += self.abort(_BAD_FRAME)
        return replies

    def finish(self, close: Close, now: float) -> bytes:
        """Close in good order, after the caller's last frame. Only the first call counts."""
        if self.state is not State.OPEN:
            return b""
        self.state, self._close = State.FINISHED, _close_frame(close)
        return self._begin_closing(now) if self._has_answered else b""

    def abort(self, close: Close) -> bytes:
        """Close without waiting for the client."""
        return self._end_with(_close_frame(close))

    def _on_control(self, opcode: int, payload: bytes, now: float) -> bytes:
        if opcode == CLOSE:
            if payload and not _is_close_code(int.from_bytes(payload[:2])):
                raise BadFrame
            return self._end_with(frame(CLOSE, payload[:2]))
        if self.state in (State.CLOSING, State.CLOSED):
            return b""
        if opcode == PING:
            return frame(PONG, payload)
        if not self._has_answered:
            self._has_answered, self._next_ping = True, now + self.limits.heartbeat
        self._gives_up_at = math.inf
        return self._begin_closing(now) if self.state is State.FINISHED else b""

    def _begin_closing(self, now: float) -> bytes:
        self.state = State.CLOSING
        self._next_ping, self._gives_up_at = math.inf, now + self.limits.timeout
        return self._close

    def _end_with(self, close_frame: bytes) -> bytes:
        has_sent_close = self.state in (State.CLOSING, State.CLOSED)
        self.state = State.CLOSED
        return b"" if has_sent_close else close_frame


def _close_frame(close: Close) -> bytes:
    return frame(CLOSE, close.code.to_bytes(2) + close.reason.encode("ascii", "replace")[:123])


def _is_close_code(code: int) -> bool:
    return 1000 <= code <= 1003 or 1007 <= code <= 1014 or 3000 <= code <= 4999
