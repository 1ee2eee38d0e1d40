"""Reading an httpx response's body without blocking.

httpx's own HTTP parser, h11, stays in charge of the body. It is only spared the chunks that come
whole, and as it never learns of those, its state stays true and the connection can be used again.
"""

import select
import socket
import ssl
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from essessey_sync.providers.httpx_layers import (
    ERROR_TRANSLATORS,
    RECORD_BYTES,
    Connection,
    connection_under,
)
from essessey_sync.sse.chunks import only_chunk, whole_chunks

_COMPRESSED_READ_BYTES = 4096  # This much can already stand for 4 MB.
_MAX_READS = 64
_ENCODINGS = ("identity", "gzip", "deflate")  # Others can expand without a useful bound.
_NOTHING_YET = (ssl.SSLWantReadError, BlockingIOError, ssl.SSLWantWriteError)
_fileno = socket.socket.fileno


def plain_body(response: Any) -> "PlainBody | None":
    """Take over the body if it is unread, chunked, and provably seen by nobody else."""
    with suppress(AttributeError, KeyError, RuntimeError):  # The internals have changed.
        if (
            (connection := connection_under(response))
            and not (response.is_stream_consumed or response.is_closed)
            and response.headers.get("transfer-encoding") == "chunked"
            and response.headers.get("content-encoding", "identity") in _ENCODINGS
            and response.status_code == 200
            and response.request.method != "HEAD"
            and "trace" not in response.request.extensions
        ):
            return PlainBody(response, connection)
    return None


class PlainBody:
    """One thread uses it at a time. A read does not raise: a failure ends the body."""

    __slots__ = (
        "_between_chunks",
        "_decoder",
        "_failure",
        "_h11",
        "_httpx",
        "_parser",
        "_read_bytes",
        "_recv",
        "_request",
        "_socket",
        "_translating_errors",
        "descriptor",
        "is_dense",
        "is_over",
        "may_hide_more",
        "timeout",
    )

    def __init__(self, response: Any, connection: Connection) -> None:
        parser, sock, self._recv = connection
        self.descriptor = sock.fileno()
        self.timeout: float | None = response.request.extensions.get("timeout", {}).get("read")
        self.is_over = False
        self.is_dense = False  # The last read found more than one TLS record waiting.
        self._failure: Exception | None = None
        self.may_hide_more = False  # Part of a TLS record may wait, which no selector would show.
        self._request = response.request
        self._httpx = sys.modules[type(response).__module__.partition(".")[0]]
        self._h11 = sys.modules["h11"]
        is_translated = type(response.stream).__name__ in ERROR_TRANSLATORS
        self._translating_errors = response.stream._reading if is_translated else nullcontext
        self._parser = parser
        self._between_chunks = not parser.trailing_data[0]  # And h11 holds no bytes.
        is_encoded = response.headers.get("content-encoding", "identity") != "identity"
        self._decoder = response._get_content_decoder() if is_encoded else None
        # A whole TLS record, so that none of one waits unseen by a selector.
        self._read_bytes = _COMPRESSED_READ_BYTES if is_encoded else RECORD_BYTES
        self._socket = sock
        response.is_stream_consumed = True
        with suppress(OSError):  # It has been closed, as the first read will say.
            sock.setblocking(False)  # httpx sets a timeout of its own before each use.

    def read_first(self) -> bytes:
        """Return what came along with the headers."""
        return self._decode(self._parse())

    def read(self, is_repeat: bool = False) -> bytes | None:
        """Return the next bytes, which may be none, or None if the socket has nothing.

        A TLS socket gives one record at a time, and finding it dry costs as much as a read. So it
        is read dry only if it was just read, or if it had several records the last time.
        """
        raw = self._receive()
        if not raw:
            return b"" if self.is_over else None
        if is_repeat or self.is_dense:
            self.is_dense = is_repeat
            for _ in range(_MAX_READS):
                if len(raw) >= self._read_bytes or not (more := self._receive()):
                    break
                raw += more
                self.is_dense = True
        if self._decoder is not None:
            self.may_hide_more = len(raw) >= self._read_bytes
        elif self._between_chunks and (data := only_chunk(raw)):
            return data
        pieces, at = whole_chunks(raw) if self._between_chunks else ([], 0)
        if at == len(raw):
            return self._decode(pieces)
        self._between_chunks = False
        self._parser.receive_data(raw[at:])
        return self._decode(pieces + self._parse())

    def is_closed(self) -> bool:
        return _fileno(self._socket) < 0

    def raise_if_failed(self) -> None:
        """Raise what reading the response in the ordinary way would have."""
        if self._failure is not None:
            with self._translating_errors():
                raise self._failure

    def time_out(self) -> None:
        self._fail("ReadTimeout", TimeoutError("The read operation timed out"))

    def break_off(self, cause: Exception) -> None:
        self._fail("ReadError", cause)

    def drain(self, seconds: float) -> None:
        """Read to the end, so that the connection is used again, unless the host keeps it open."""
        deadline = time.monotonic() + seconds
        waiting = select.poll()
        waiting.register(self.descriptor, select.POLLIN)
        while not self.is_over and (left := deadline - time.monotonic()) > 0:
            if self.read() is None:
                waiting.poll(left * 1000)

    def hang_up(self) -> None:
        """Make a read on another thread fail. Only for whoever has yet to close the response."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _receive(self) -> bytes:
        try:
            # A TLS object would go on with a closed descriptor, where its socket raises.
            recv = self._recv if _fileno(self._socket) >= 0 else self._socket.recv
            raw = recv(self._read_bytes)
        except _NOTHING_YET:
            return b""
        except ssl.SSLEOFError:
            raw = b""
        except (OSError, ValueError) as failure:
            self.break_off(failure)
            return b""
        if not raw:
            self._fail("RemoteProtocolError", EOFError("The host hung up in mid-body."))
        return raw

    def _parse(self) -> list[bytes]:
        h11, parser, pieces = self._h11, self._parser, []
        try:
            while type(event := parser.next_event()) is h11.Data:
                pieces.append(bytes(event.data))
                self._between_chunks = event.chunk_end and parser.trailing_data[0] == b"\r\n"
            if event is not h11.NEED_DATA:
                self.is_over, self._failure = True, None  # A hang-up after the end is no failure.
        except h11.ProtocolError as failure:
            self._fail("RemoteProtocolError", failure)
        return pieces

    def _decode(self, pieces: list[bytes]) -> bytes:
        if self._decoder is None:
            return b"".join(pieces)
        decoded: list[bytes] = []
        try:
            for piece in pieces:
                decoded += _each(self._decoder.decode(piece))
            if self.is_over and self._failure is None:
                decoded += _each(self._decoder.flush())
        except Exception as failure:
            self.is_over, self._failure = True, failure
        return b"".join(decoded)

    def _fail(self, name: str, cause: Exception) -> None:
        failure: Exception = getattr(self._httpx, name)(str(cause), request=self._request)
        failure.__cause__ = cause
        self.is_over, self._failure = True, failure


def _each(output: bytes | Iterator[bytes]) -> Iterator[bytes]:
    """httpx's decoders return bytes, and those of httpx2 yield them."""
    return iter((output,)) if isinstance(output, bytes) else output
