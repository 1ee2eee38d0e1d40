"""Waking a thread that is blocked on an httpx or urllib3 response."""

import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from essessey_sync.core.protocols import Closing

DRAIN_SECONDS = 0.1


class ResponseSocket(Closing):
    """Closing a response from another thread does not wake its reader. A socket shutdown does.

    That is safe only while the response has the socket to itself: on HTTP/1.x, and before the
    socket goes back to the pool. Otherwise `interrupt` does nothing.
    """

    def __init__(self, response: Any) -> None:
        self._response = response
        # What the client itself calls at the end of the body, to give the socket back.
        self._hook = "release_conn" if hasattr(response, "release_conn") else "close"
        self._release = getattr(response, self._hook)
        self._lock = threading.Lock()  # Guards `_socket`.
        self._socket = _urllib3_socket(response) or _httpx_socket(response)
        if self._socket is not None:
            setattr(response, self._hook, self._give_back)

    def interrupt(self) -> None:
        with self._lock, suppress(OSError):
            if self._socket is not None:
                # Not SSLSocket's own method, which drops the TLS state under the reader.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def drain(self, rest: Iterable[object]) -> None:
        """Read `rest` to its end, unless the host keeps it open."""
        if self._socket is None:
            return
        deadline = threading.Timer(DRAIN_SECONDS, self.interrupt)
        deadline.daemon = True
        with suppress(Exception):  # The answer is whole, so at worst the connection is lost.
            deadline.start()
            for _ in rest:
                pass
        deadline.cancel()

    def close(self) -> None:
        self._let_go()
        self._response.close()

    def _give_back(self) -> None:
        self._let_go()
        self._release()

    def _let_go(self) -> None:
        with self._lock:
            if self._socket is not None:
                self._socket = None
                delattr(self._response, self._hook)


def _urllib3_socket(response: Any) -> socket.socket | None:
    found = getattr(getattr(response, "connection", None), "sock", None)
    return found if isinstance(found, socket.socket) else None


def _httpx_socket(response: Any) -> socket.socket | None:
    extensions = getattr(response, "extensions", None)
    if not isinstance(extensions, dict) or response.is_closed:
        return None
    stream = extensions.get("network_stream")
    if stream is None or not extensions.get("http_version", b"").startswith(b"HTTP/1"):
        return None
    found = stream.get_extra_info("socket")
    return found if isinstance(found, socket.socket) else None
