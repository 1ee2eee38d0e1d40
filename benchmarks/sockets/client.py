"""A WebSocket reader for a crowd. It answers pings and the close, and keeps the rest for later."""

import socket
import time

from essessey_sync.ws.envelope import unwrap
from essessey_sync.ws.frames import CLOSE, PING, PONG, TEXT

_HANDSHAKE = (
    "GET {} HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


class WebSocketReader:
    def __init__(self, port, path):
        self.socket = socket.create_connection(("127.0.0.1", port), 120)
        self.socket.sendall(_HANDSHAKE.format(path).encode())
        self._buffer = b""
        self._is_open = False
        self._texts = []  # Each with the time at which it came.

    def receive(self):
        data = self.socket.recv(1 << 16)
        buffer, came_at = self._buffer + data, time.monotonic_ns()
        if not self._is_open and b"\r\n\r\n" in buffer:
            head, _, buffer = buffer.partition(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 101"), head
            self._is_open = True
        while self._is_open and len(buffer) >= 2:
            start, size = (4, int.from_bytes(buffer[2:4])) if buffer[1] == 126 else (2, buffer[1])
            if len(buffer) < start + size:
                break
            opcode, payload = buffer[0] & 0x0F, buffer[start : start + size]
            buffer = buffer[start + size :]
            if opcode == TEXT:
                self._texts.append((came_at, payload))
            else:  # A mask of zeros leaves the payload as it is.
                reply = {PING: PONG, CLOSE: CLOSE}[opcode]
                self.socket.sendall(bytes((0x80 | reply, 0x80 | size, 0, 0, 0, 0)) + payload)
        self._buffer = buffer
        return data

    def tokens(self):
        for came_at, text in self._texts:
            if (event := unwrap(text)).event == "content_block_delta":
                yield event.json()["delta"]["text"], came_at
