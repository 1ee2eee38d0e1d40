"""Finding the socket under an httpx response, and proving that nothing on the way watches it."""

import socket
import ssl
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

RECORD_BYTES = 16 * 1024  # The most that a TLS record holds.

_PACKAGES = ("httpx", "httpx2", "httpcore", "httpcore2", "anthropic", "anyio")
# Each object's class, the methods that a body passes through, and where it keeps the next object.
_Layer = tuple[str, tuple[str, ...], str]
_H11_METHODS = "_receive_response_body", "_receive_event"
_SYNC_LAYERS = (
    ("Response", ("iter_bytes", "iter_raw"), "stream"),
    ("ResponseBody", ("__iter__",), "_body"),
    ("BoundSyncStream", ("__iter__",), "_stream"),
    ("ResponseStream", ("__iter__",), "_httpcore_stream"),
    ("PoolByteStream", ("__iter__",), "_stream"),
    ("HTTP11ConnectionByteStream", ("__iter__",), "_connection"),
    ("HTTP11Connection", _H11_METHODS, "_network_stream"),
    ("SyncStream", ("read",), "_sock"),
)
_ASYNC_LAYERS = (
    ("Response", ("aiter_bytes", "aiter_raw"), "stream"),
    ("AsyncResponseBody", ("__aiter__",), "_body"),
    ("BoundAsyncStream", ("__aiter__",), "_stream"),
    ("AsyncResponseStream", ("__aiter__",), "_httpcore_stream"),
    ("PoolByteStream", ("__aiter__",), "_stream"),
    ("HTTP11ConnectionByteStream", ("__aiter__",), "_connection"),
    ("AsyncHTTP11Connection", _H11_METHODS, "_network_stream"),
    ("AnyIOStream", ("read",), "_stream"),
    ("TLSStream", ("receive",), "transport_stream"),
    ("SocketStream", ("receive",), "_transport"),
)
ERROR_TRANSLATORS = "ResponseBody", "AsyncResponseBody"  # Anthropic's SDK raises errors of its own.
_OPTIONAL = (*ERROR_TRANSLATORS, "TLSStream")


class Connection(NamedTuple):
    parser: Any  # An `h11.Connection`.
    socket: socket.socket
    receive: Callable[[int], bytes]  # Like the socket's `recv`, after any TLS.


def connection_under(response: Any) -> Connection | None:
    """None unless each layer is the library's own, unchanged. Call it where the client runs.

    It may raise instead if the internals have changed.
    """
    found = _sync_connection(response) or _async_connection(response)
    return found if found and type(found.parser) is sys.modules["h11"].Connection else None


def _sync_connection(response: Any) -> Connection | None:
    layers, sock = _descend(response, _SYNC_LAYERS)
    if _name_of(sock) not in ("socket.socket", "ssl.SSLSocket"):
        return None
    tls = layers["SyncStream"].get_extra_info("ssl_object")  # It is quicker than its socket.
    return Connection(layers["HTTP11Connection"]._h11_state, sock, tls.read if tls else sock.recv)


def _async_connection(response: Any) -> Connection | None:
    """anyio has the event loop read a socket only while a task waits for it, which none does."""
    layers, transport = _descend(response, _ASYNC_LAYERS)
    if (
        _name_of(transport) != "asyncio.selector_events._SelectorSocketTransport"
        or transport.is_reading()
        or transport.is_closing()
        or layers["SocketStream"]._protocol.read_queue
    ):
        return None
    sock, tls = transport._sock, layers.get("TLSStream")
    receive = _MemoryTLS(sock, tls._ssl_object, tls._read_bio).read if tls else sock.recv
    return Connection(layers["AsyncHTTP11Connection"]._h11_state, sock, receive)


def _descend(inner: Any, path: Sequence[_Layer]) -> tuple[dict[str, Any], Any]:
    """Return the layers by name, and what the last one wraps, or None if the path is another."""
    layers = {}
    for name, methods, attribute in path:
        if _is_untouched(inner, name, methods):
            layers[name], inner = inner, getattr(inner, attribute)
        elif name not in _OPTIONAL:
            return layers, None
    return layers, inner


def _is_untouched(layer: object, name: str, methods: tuple[str, ...]) -> bool:
    kind = type(layer)
    if kind.__name__ != name or kind.__module__.partition(".")[0] not in _PACKAGES:
        return False
    return all(
        type(function := getattr(kind, method, None)) is FunctionType
        and function.__globals__["__name__"].partition(".")[0] in _PACKAGES
        and method not in getattr(layer, "__dict__", ())
        for method in methods
    )


def _name_of(thing: object) -> str:
    return f"{type(thing).__module__}.{type(thing).__name__}"


class _MemoryTLS:
    """An async client's TLS, which has no socket of its own and is handed the bytes."""

    __slots__ = ("_failure", "_incoming", "_socket", "_tls")

    def __init__(self, sock: socket.socket, tls: ssl.SSLObject, incoming: ssl.MemoryBIO) -> None:
        self._socket = sock
        self._tls = tls
        self._incoming = incoming
        self._failure: ssl.SSLError | None = None

    def read(self, size: int) -> bytes:
        """Decrypt all that `size` more bytes complete, since no selector would show the rest."""
        if self._failure is not None:
            raise self._failure
        incoming, data = self._incoming, b""
        if not incoming.pending and not incoming.write(self._socket.recv(size)):
            return b""
        try:
            while record := self._tls.read(RECORD_BYTES):
                data += record
                if not incoming.pending:
                    return data
        except ssl.SSLWantReadError:
            if data:
                return data
            raise
        except ssl.SSLError as failure:
            if not data:
                raise
            self._failure = failure  # The good records come first.
        with suppress(OSError):  # TLS has ended, and this makes a selector ask for the next read.
            self._socket.shutdown(socket.SHUT_RD)
        return data
