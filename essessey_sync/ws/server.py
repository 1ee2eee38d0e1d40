"""A server's WebSocket on a blocking socket, driven by a single thread."""

import socket
import ssl
from contextlib import suppress
from time import monotonic

from essessey_sync.ws.protocol import Close, ServerProtocol, State

_POLL_SECONDS = 0.5
_LINGER_SECONDS = 1.0


class PeerGone(Exception):
    """The client left, stalled or broke a rule. Nothing more can be sent."""


class ServerSocket:
    def __init__(self, sock: socket.socket, protocol: ServerProtocol) -> None:
        self._sock = sock
        self._protocol = protocol

    def accept(self, acceptance: bytes) -> None:
        with suppress(OSError):  # Development servers leave Nagle on, which delays small frames.
            self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send(acceptance)

    def send(self, data: bytes) -> None:
        view = memoryview(data)
        try:
            while view:  # The timeout of `sendall` would be for all of it, however large.
                self._sock.settimeout(self._protocol.limits.timeout)
                view = view[self._sock.send(view[:65536]) :]
        except OSError as error:
            raise PeerGone(str(error)) from None

    def poll(self, wait: float = 0) -> float:
        """Answer the client and ping it if that is due. Returns the seconds until the next call."""
        protocol = self._protocol
        while protocol.state is not State.CLOSED and (data := self._receive(wait)) is not None:
            wait = 0
            self.send(protocol.receive(data, monotonic()))
        self.send(protocol.tick(monotonic()))
        if protocol.state is State.CLOSED:
            self._linger()
            raise PeerGone("the connection is closed")
        return min(max(0, protocol.due - monotonic()), _POLL_SECONDS)

    def close(self, close: Close) -> None:
        """Stay until the client has read everything and has closed too, then raise `PeerGone`."""
        self.send(self._protocol.finish(close, monotonic()))
        wait = 0.0
        while True:
            wait = self.poll(wait)

    def hang_up(self) -> None:
        """The descriptor stays open for its owner, whose next write gets EPIPE."""
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        with suppress(OSError):
            self._sock.settimeout(None)

    def _linger(self) -> None:
        """Let the client hang up first, so that no reset overtakes our last frame."""
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_WR)
        deadline = monotonic() + _LINGER_SECONDS
        while (left := deadline - monotonic()) > 0:
            self._receive(left)

    def _receive(self, wait: float) -> bytes | None:
        try:
            self._sock.settimeout(wait)
            data = self._sock.recv(16384)
        except (TimeoutError, BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return None
        except OSError as error:
            raise PeerGone(str(error)) from None
        if not data:
            raise PeerGone("it hung up")
        return data
