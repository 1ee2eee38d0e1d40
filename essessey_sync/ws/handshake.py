"""The server's side of a WebSocket's opening handshake (RFC 6455, section 4.2)."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

_KEY_SUFFIX = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_is_key = re.compile(r"[A-Za-z0-9+/]{22}==").fullmatch  # Sixteen bytes in base64.
_NOT_FOR_A_101 = {"content-type", "content-length", "transfer-encoding", "connection", "upgrade"}


class BadHandshake(Exception):
    """The request does not ask for a WebSocket."""


def client_key(environ: Mapping[str, Any]) -> str:
    """Return the key of a request for a WebSocket."""

    def lists(header: str, token: str) -> bool:
        return token in map(str.strip, environ.get(header, "").lower().split(","))

    if environ.get("REQUEST_METHOD") != "GET" or not lists("HTTP_UPGRADE", "websocket"):
        raise BadHandshake("Expected a GET with 'Upgrade: websocket'")
    if not lists("HTTP_CONNECTION", "upgrade"):
        raise BadHandshake("Expected 'Connection: Upgrade'")
    if not lists("HTTP_SEC_WEBSOCKET_VERSION", "13"):
        raise BadHandshake("Expected 'Sec-WebSocket-Version: 13'")
    key: str = environ.get("HTTP_SEC_WEBSOCKET_KEY", "").strip()
    if not _is_key(key):
        raise BadHandshake("The Sec-WebSocket-Key is missing or malformed")
    return key


def acceptance(key: str, headers: Iterable[tuple[str, str]]) -> bytes:
    """Return the 101 response, with the application's headers."""
    digest = hashlib.sha1(key.encode() + _KEY_SUFFIX, usedforsecurity=False).digest()
    lines = [
        "HTTP/1.1 101 Switching Protocols",
        "Upgrade: websocket",
        "Connection: Upgrade",
        f"Sec-WebSocket-Accept: {base64.b64encode(digest).decode()}",
        *(f"{name}: {value}" for name, value in headers if name.lower() not in _NOT_FOR_A_101),
    ]
    if any("\r" in line or "\n" in line for line in lines):
        raise ValueError("A header of the response holds a line break.")
    return "\r\n".join([*lines, "", ""]).encode("latin-1")
