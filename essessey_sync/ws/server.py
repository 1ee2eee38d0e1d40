"""The server's end of a WebSocket that only sends, driven by a single thread.

simple-websocket's server is not used. Its second thread writes pongs into the middle of our
frames, keeps all that a client sends, and closes the socket before the client has read it.
"""

import socket
import ssl
import time
from collections.abc import Iterable
from contextlib import suppress

from essessey_sync.core.extras import needs_extra

with needs_extra("ws"):
    from wsproto import WSConnection
    from wsproto.connection import ConnectionState, ConnectionType
    from wsproto.events import AcceptConnection, CloseConnection, Ping, Pong, TextMessage
    from wsproto.utilities import RemoteProtocolError

Headers = list[tuple[bytes, bytes]]

_MESSAGE_TOO_BIG = 1009
_FIRST_PING_SECONDS = 0.05
_POLL_SECONDS = 0.5
_LINGER_SECONDS = 1.0


class PeerGone(Exception):
    """The client left, stalled or broke a rule. Nothing more can be sent."""


class ServerSocket:
    """Raises ValueError if `headers` do not ask for a WebSocket, and does no I/O until `accept`.

    It pings every `heartbeat` seconds, and gives up on a client that takes `timeout` seconds to
    answer or to read. Messages are discarded, up to `max_client_bytes` between two pings.
    """

    def __init__(
        self,
        sock: socket.socket,
        headers: Headers,
        heartbeat: float,
        timeout: float,
        max_client_bytes: int,
    ) -> None:
        self._sock = sock
        self._heartbeat = heartbeat
        self._timeout = timeout
        self._max_client_bytes = max_client_bytes
        self._received = 0
        self._has_answered = False
        self._opened_at = self._next_ping = 0.0
        self._unanswered_since: float | None = None
        self._ws = WSConnection(ConnectionType.SERVER)
        try:
            self._ws.initiate_upgrade_connection(headers, "/")
        except RemoteProtocolError as error:
            raise ValueError(str(error)) from None
        except Exception:  # From h11 or a codec, and it may quote the header.
            raise ValueError("A header is missing or malformed") from None
        list(self._ws.events())

    def accept(self, headers: Headers) -> None:
        if self._sock.family in (socket.AF_INET, socket.AF_INET6):
            with suppress(OSError):  # Flask's server leaves Nagle on, which delays small frames.
                self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._write(self._ws.send(AcceptConnection(extra_headers=headers)))
        self._opened_at = self._next_ping = time.monotonic()

    def send(self, texts: Iterable[str]) -> None:
        """Send a frame for each text, in one write."""
        self._write(b"".join([self._ws.send(TextMessage(text)) for text in texts]))

    def poll(self, wait: float = 0) -> float:
        """Answer the client and ping it if that is due. Returns the seconds until the next call."""
        self._read(wait)
        now = time.monotonic()
        if self._unanswered_since is not None and now - self._unanswered_since > self._timeout:
            raise PeerGone("it answers no ping")
        if now >= self._next_ping:
            # simple-websocket's client sits on frames that came with the handshake until more
            # bytes come, so pings are frequent until the first pong.
            pause = self._heartbeat
            if not self._has_answered:
                pause = min(pause, max(_FIRST_PING_SECONDS, now - self._opened_at))
            self._next_ping = now + pause
            self._unanswered_since = self._unanswered_since or now
            self._received = 0
            self._write(self._ws.send(Ping()))
        return min(self._next_ping - now, _POLL_SECONDS)

    def close(self, code: int, reason: str = "") -> None:
        """Stay until the client has read everything and has closed too, then raise `PeerGone`.

        Leaving earlier would turn its next ping or pong into a reset that wipes what it has not
        yet read.
        """
        wait = 0.0
        while not self._has_answered:
            wait = self.poll(wait)
        self._write(self._ws.send(CloseConnection(code, reason)))
        deadline = time.monotonic() + self._timeout
        while (left := deadline - time.monotonic()) > 0:
            self._read(left)
        raise PeerGone("it did not answer our close")

    def hang_up(self) -> None:
        """The descriptor stays open for its owner, whose next write gets EPIPE."""
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        with suppress(OSError):
            self._sock.settimeout(None)

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        try:
            self._sock.settimeout(self._timeout)
            while view:  # The timeout of `sendall` would be for all of it, however large.
                view = view[self._sock.send(view[:65536]) :]
        except OSError as error:
            raise PeerGone(str(error)) from None

    def _read(self, wait: float) -> None:
        while (data := self._receive(wait)) is not None:
            wait = 0
            self._received += len(data)
            if self._received > self._max_client_bytes:
                self._refuse(_MESSAGE_TOO_BIG, "too_much_data")
            self._ws.receive_data(data)
            for event in self._ws.events():
                if isinstance(event, Pong):
                    self._has_answered = True
                    self._unanswered_since = None
                elif isinstance(event, Ping) and self._ws.state is ConnectionState.OPEN:
                    self._write(self._ws.send(event.response()))
                elif isinstance(event, CloseConnection):
                    if self._ws.state is ConnectionState.REMOTE_CLOSING:
                        self._write(self._ws.send(event.response()))
                    elif self._ws.state is ConnectionState.OPEN:  # How wsproto says "malformed".
                        self._refuse(event.code, "bad_frame")
                    raise PeerGone("it closed")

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

    def _refuse(self, code: int, reason: str) -> None:
        if self._ws.state is ConnectionState.OPEN:
            self._write(self._ws.send(CloseConnection(code, reason)))
            deadline = time.monotonic() + _LINGER_SECONDS  # So that no reset overtakes the code.
            while (left := deadline - time.monotonic()) > 0:
                self._receive(left)
        raise PeerGone(reason)
