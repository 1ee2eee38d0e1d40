"""A turn or a source served over a WebSocket: by our gunicorn worker, or else on this thread."""

import logging
import socket
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import monotonic

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import WaitingSource, close_if_closable
from essessey_sync.errors import CannotResume, ConfigurationError, TooManyReaders
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.host import Request
from essessey_sync.hub.turn import Turn
from essessey_sync.hub.watch import Watch
from essessey_sync.message.hidden import Hide, hidden_words
from essessey_sync.message.publisher import Context
from essessey_sync.sse.response import HEARTBEAT_SECONDS
from essessey_sync.ws import handshake
from essessey_sync.ws.frames import text_frame
from essessey_sync.ws.protocol import Close, Limits, ServerProtocol
from essessey_sync.ws.server import PeerGone, ServerSocket
from essessey_sync.wsgi import close_codes
from essessey_sync.wsgi.answer import Answer, error_body
from essessey_sync.wsgi.reader import (
    Streamable,
    check_streamable,
    is_started_by,
    open_reader,
    repeats_a_spawn,
)
from essessey_sync.wsgi.request import Environ, WebSocket, hand_over_websocket, read_request
from essessey_sync.wsgi.servers import request_socket

logger = logging.getLogger(__name__)

TIMEOUT = 60.0
MAX_CLIENT_BYTES = 16_384


class Upgrade:
    """A WebSocket that is ready to be accepted. The framework's response runs `serve`."""

    def __init__(
        self,
        environ: Environ,
        what: Streamable,
        open_source: Callable[[], Iterable[Event] | None],
        limits: Limits,
    ) -> None:
        """Raises `BadHandshake` if the request does not ask for a WebSocket."""
        self._key = handshake.client_key(environ)
        self._protocol = ServerProtocol(limits, monotonic())
        self._socket = ServerSocket(_socket_of(environ), self._protocol)
        self._environ = environ
        self._limited = not is_started_by(read_request(environ), what)
        self._farewell = (
            close_codes.after_watch if isinstance(what, Watch) else close_codes.after_turn
        )
        self._open_source = open_source
        self._source: object = what  # What this object has to close.

    def close(self) -> None:
        """Close a source, served or not. A turn goes on without its reader."""
        close_if_closable(self._source)

    def serve(
        self, headers: Iterable[tuple[str, str]], before_waiting: Callable[[], None] = lambda: None
    ) -> Iterator[bytes]:
        """A WSGI body that yields nothing, and hangs up so that the server writes nothing more.

        No wrapper of the body ever sees a frame, so none keeps our worker from taking over.
        """
        try:
            self._serve(handshake.acceptance(self._key, headers), before_waiting)
        except PeerGone as end:
            logger.debug("A WebSocket's client is gone: %s.", end)
        finally:
            self._socket.hang_up()
            self.close()
        yield from ()

    def _serve(self, acceptance: bytes, before_waiting: Callable[[], None]) -> None:
        source = self._open()
        offer = None
        if source is None or isinstance(source, Cursor):
            offer = WebSocket(acceptance, self._protocol, source, self._farewell)
        try:
            if hand_over_websocket(self._environ, offer, limited=self._limited):
                self._source = None
                return
        except TooManyReaders as refusal:
            self._socket.accept(acceptance + self._protocol.abort(close_codes.after_error(refusal)))
            return
        before_waiting()
        self._socket.accept(acceptance)
        close = close_codes.FINISHED if source is None else self._stream(source)
        self.close()
        self._socket.close(close)

    def _open(self) -> Iterable[Event] | None:
        """Return the events to send. If there are none, the protocol has been told why."""
        try:
            source, close = self._open_source(), close_codes.FINISHED
        except Exception as error:
            source, close = None, close_codes.after_error(error)
        if source is None:
            self.close()
            self._protocol.finish(close, monotonic())
        self._source = source
        return source

    def _stream(self, source: Iterable[Event]) -> Close:
        log = source.log if isinstance(source, Cursor) else None
        try:
            read = _frame_reader(source)
            while True:
                try:
                    frames = read(self._socket.poll())
                except TimeoutError:
                    if isinstance(source, WaitingSource):
                        continue
                    raise
                if frames is None:
                    break
                self._socket.send(frames)
        except PeerGone:
            raise
        except Exception as error:
            return close_codes.after_error(error)
        if isinstance(source, Cursor):
            return self._farewell(source, log)
        return close_codes.FINISHED


def _frame_reader(source: Iterable[Event]) -> Callable[[float], bytes | None]:
    if isinstance(source, WaitingSource):
        return source.encoded(text_frame)
    frames = map(text_frame, source)
    return lambda timeout: next(frames, None)


def websocket_answer(
    environ: Environ,
    what: Streamable,
    *,
    context: Context,
    hide: Hide | None,
    origins: Iterable[str],
    timeout: float,
    max_client_bytes: int,
) -> Upgrade | Answer:
    """Return the upgrade, or the HTTP answer that refuses it. `context` is for a spawn."""
    check_streamable(what)
    if not (timeout > 0 and max_client_bytes >= 256):
        raise ConfigurationError("timeout must be positive, and max_client_bytes at least 256.")
    heartbeat = (
        what.runtime.settings.heartbeat if isinstance(what, Turn | Watch) else HEARTBEAT_SECONDS
    )
    request, upgrade = read_request(environ), None
    try:
        hidden = None if hide is None else hidden_words(hide)
        if not _is_allowed(environ, [origins] if isinstance(origins, str) else origins):
            return _refusal(403, "foreign_origin", "This Origin is not among the allowed origins.")
        open_source = partial(_open_source, request, what, context, hidden)
        upgrade = Upgrade(environ, what, open_source, Limits(heartbeat, timeout, max_client_bytes))
    except handshake.BadHandshake as error:
        return _refusal(400, "bad_handshake", f"This is not a WebSocket handshake. {error}.")
    finally:
        if upgrade is None:
            _abandon(request, what)
    return upgrade


def _open_source(
    request: Request, what: Streamable, context: Context, hide: Hide | None
) -> Iterable[Event] | None:
    if repeats_a_spawn(request, what):
        raise CannotResume("A spawned turn is not kept.")
    return open_reader(request, what, context, hide=hide)


def _abandon(request: Request, what: Streamable) -> None:
    """Do not let a refused request cost a model's answer."""
    if not isinstance(what, Turn):
        close_if_closable(what)
    elif is_started_by(request, what):
        what.cancel()


def _is_allowed(environ: Environ, origins: Iterable[str]) -> bool:
    """Browsers send cookies with any site's WebSocket, so only Origin tells a foreign page."""
    origin = environ.get("HTTP_ORIGIN")
    if origin is None:  # Not a browser.
        return True
    origin = origin.lower()
    if any(listed.lower().removesuffix("/") in (origin, "*") for listed in origins):
        return True
    # A proxy that ends TLS may hide it from us, so "http" here does not rule out "https" there.
    schemes = ("https",) if environ.get("wsgi.url_scheme") == "https" else ("https", "http")
    return origin in [f"{scheme}://{environ.get('HTTP_HOST', '').lower()}" for scheme in schemes]


def _socket_of(environ: Environ) -> socket.socket:
    if (sock := request_socket(environ)) is None:
        raise ConfigurationError(
            "A WebSocket needs the request's socket, which only gunicorn and the development "
            "servers of Flask and Django give. Run one of them, or use sse_response."
        )
    return sock


def _refusal(status: int, code: str, message: str) -> Answer:
    headers = {"Content-Type": "application/json", "Sec-WebSocket-Version": "13"}
    return Answer(status, headers, error_body(code, message))
