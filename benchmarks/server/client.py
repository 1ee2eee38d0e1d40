"""Many readers on one thread. They only collect bytes, which are checked once timing is over."""

import selectors
import socket
import time

from essessey_sync.sse import SSESource

_PATIENCE = 120


class Reader:
    def __init__(self, port, path):
        self.socket = socket.create_connection(("127.0.0.1", port), _PATIENCE)
        self.socket.sendall(
            f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode()
        )
        self.is_timed = True
        self.pieces = []  # Each with the time at which it came.

    def receive(self):
        data = self.socket.recv(1 << 18)
        self.pieces.append((time.monotonic_ns(), data))
        return data

    def has_token(self):
        return any(b"text_delta" in data for _, data in self.pieces)

    def tokens(self):
        """Yield each token's text with the time at which its last byte came."""
        for event in SSESource(self._body()):
            if event.event == "content_block_delta":
                yield event.json()["delta"]["text"], self._came_at

    def _body(self):
        """Undo the headers and the chunk framing."""
        buffer, in_body = b"", False
        for came_at, data in self.pieces:
            self._came_at = came_at
            buffer += data
            if not in_body:
                if b"\r\n\r\n" not in buffer:
                    continue
                head, _, buffer = buffer.partition(b"\r\n\r\n")
                in_body = True
                assert head.startswith(b"HTTP/1.1 200"), head
            at = 0
            while (start := buffer.find(b"\r\n", at) + 2) > 1:
                stop = start + int(buffer[at:start], 16)
                if stop + 2 > len(buffer):
                    break
                yield buffer[start:stop]
                at = stop + 2
            buffer = buffer[at:]


class Crowd:
    def __init__(self, port):
        self.readers = []
        self._port = port
        self._selector = selectors.DefaultSelector()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._selector.close()
        for reader in self.readers:
            reader.socket.close()

    def add(self, path, kind=Reader):
        reader = kind(self._port, path)
        self.readers.append(reader)
        self._selector.register(reader.socket, selectors.EVENT_READ, reader)
        return reader

    def read_for(self, seconds):
        """Returns whether every stream has ended."""
        deadline = time.monotonic() + seconds
        while self._selector.get_map() and (left := deadline - time.monotonic()) > 0:
            for key, _ in self._selector.select(left):
                if not key.data.receive():
                    self._selector.unregister(key.fileobj)
                    key.fileobj.close()
        return not self._selector.get_map()

    def read_to_end(self):
        assert self.read_for(_PATIENCE), "a stream did not end"
        self._selector.close()


def get(port, path):
    crowd = Crowd(port)
    reader = crowd.add(path)
    crowd.read_to_end()
    return reader
