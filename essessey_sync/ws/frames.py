"""WebSocket frames (RFC 6455, section 5): writing a server's, and reading a client's."""

from collections.abc import Iterator
from itertools import cycle
from operator import xor

from essessey_sync.core.event import Event
from essessey_sync.ws.envelope import wrap

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10

_FINAL = _MASKED = 0x80
_RESERVED_BITS = 0x70
_MAX_SHORT_LENGTH = 125  # Also the most that a control frame may hold.
_LENGTH_BYTES = {126: 2, 127: 8}
_MASK_BYTES = 4


class BadFrame(Exception):
    """The client broke a rule of the protocol."""


def frame(opcode: int, payload: bytes = b"") -> bytes:
    size = len(payload)
    if size <= _MAX_SHORT_LENGTH:
        return bytes((_FINAL | opcode, size)) + payload
    marker = 126 if size < 1 << 16 else 127
    return bytes((_FINAL | opcode, marker)) + size.to_bytes(_LENGTH_BYTES[marker]) + payload


def text_frame(event: Event) -> bytes:
    """A server masks nothing, so all readers get the same bytes."""
    return frame(TEXT, wrap(event).encode())


class ControlReader:
    """Finds a client's control frames and passes over its messages. It keeps under 140 bytes."""

    __slots__ = ("_buffer", "_is_in_message", "_to_skip")

    def __init__(self) -> None:
        self._buffer = b""
        self._to_skip = 0  # What is still to come of a message's frame.
        self._is_in_message = False  # The message has more frames.

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield the opcode and payload of each control frame that `data` completes."""
        data, at = self._buffer + data, self._to_skip
        while at + 2 <= len(data):
            first, second = data[at : at + 2]
            opcode, size = first & 0x0F, second & ~_MASKED
            self._check(first, second)
            mask_at = at + 2 + _LENGTH_BYTES.get(size, 0)
            start = mask_at + _MASK_BYTES
            if start + (size if opcode >= CLOSE else 0) > len(data):
                break
            if size in _LENGTH_BYTES:
                size = int.from_bytes(data[at + 2 : mask_at])
            at = start + size
            if opcode >= CLOSE:
                yield opcode, bytes(map(xor, data[start:at], cycle(data[mask_at:start])))
            else:
                self._is_in_message = not first & _FINAL
        self._buffer, self._to_skip = data[at:], max(0, at - len(data))

    def _check(self, first: int, second: int) -> None:
        opcode = first & 0x0F
        if opcode in (CLOSE, PING, PONG):
            is_sound = bool(first & _FINAL) and second & ~_MASKED <= _MAX_SHORT_LENGTH
        else:
            is_sound = opcode in ((CONTINUATION,) if self._is_in_message else (TEXT, BINARY))
        if not is_sound or first & _RESERVED_BITS or not second & _MASKED:
            raise BadFrame
