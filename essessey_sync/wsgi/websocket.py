"""A turn or a source served over a WebSocket, on the request's own thread and socket."""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import WaitingSource, close_if_closable
from essessey_sync.errors import CannotResume, ConfigurationError, EssesseyError, Unavailable
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.host import Request
from essessey_sync.hub.turn import Turn
from essessey_sync.hub.watch import Watch
from essessey_sync.message.joining import is_recovering
from essessey_sync.message.publisher import Context
from essessey_sync.message.wire import TERMINAL
from essessey_sync.sse.response import HEARTBEAT_SECONDS
from essessey_sync.ws.envelope import wrap
from essessey_sync.ws.server import PeerGone, ServerSocket
from essessey_sync.wsgi.answer import Answer, error_body
from essessey_sync.wsgi.reader import (
    Streamable,
    check_streamable,
    is_started_by,
    open_reader,
    repeats_a_spawn,
)
from essessey_sync.wsgi.request import Environ, read_request
from essessey_sync.wsgi.servers import check_server

logger = logging.getLogger(__name__)

# A page cannot see the status of a refused handshake, so these say what HTTP would have.
FINISHED = 1000
FAILED = 1011
RECONNECT = 1012
TRY_LATER = 1013
GONE = 4410

_BATCH = 256
_REQUEST_HEADERS = "host", "connection", "upgrade", "sec-websocket-key", "sec-websocket-version"
_NOT_FOR_A_101 = {"content-type", "content-length", "transfer-encoding", "connection", "upgrade"}


class Upgrade:
    """A WebSocket that is ready to be accepted. The framework's response runs `serve`."""

    def __init__(
        self, socket: ServerSocket, what: Streamable, request: Request, context: Context
    ) -> None:
        self._socket = socket
        self._what = what
        self._request = request
        self._context = context

    def close(self) -> None:
        """Close a source, served or not. A turn goes on without its reader."""
        close_if_closable(self._what)

    def serve(self, headers: Iterable[tuple[str, str]]) -> Iterator[bytes]:
        """A WSGI body that yields nothing, and hangs up so that the server writes nothing more."""
        kept = [(name, value) for name, value in headers if name.lower() not in _NOT_FOR_A_101]
        try:
            self._socket.accept([(name.encode(), value.encode("latin-1")) for name, value in kept])
            self._socket.close(*self._stream())
        except PeerGone as end:
            logger.debug("A WebSocket's client is gone: %s.", end)
        finally:
            self._socket.hang_up()
            self.close()
        yield from ()

    def _stream(self) -> tuple[int, str]:
        """Send the events, and return the code and the reason to close with."""
        source: Iterable[Event] = ()
        try:
            if repeats_a_spawn(self._request, self._what):
                raise CannotResume("A spawned turn is not kept.")
            opened = open_reader(self._request, self._what, self._context)
            source = () if opened is None else opened
            is_whole = self._send_all(source) and not isinstance(self._what, Watch)
            if is_whole or not isinstance(source, Cursor):
                return FINISHED, ""
            return RECONNECT, "shutdown"  # The hub let this reader go, or more is to come.
        except PeerGone:
            raise
        except CannotResume as error:
            return GONE, error.code
        except Unavailable as error:
            logger.warning("A WebSocket was turned away: %s", error)
            return TRY_LATER, error.code
        except Exception as error:
            logger.exception("A WebSocket's source failed.")
            return FAILED, error.code if isinstance(error, EssesseyError) else EssesseyError.code
        finally:
            close_if_closable(source)

    def _send_all(self, source: Iterable[Event]) -> bool:
        """Returns whether the last event ended the message."""
        events = iter(source)
        ended = False
        while True:
            wait = self._socket.poll()
            if isinstance(source, WaitingSource):
                try:
                    batch = source.get_batch(wait, _BATCH)
                except TimeoutError:
                    continue
            else:
                batch = list(islice(events, 1))
            if not batch:
                return ended
            self._socket.send(map(wrap, batch))
            ended = batch[-1].event in TERMINAL and not is_recovering(batch[-1])


def websocket_answer(
    environ: Environ,
    what: Streamable,
    *,
    context: Context,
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
    request, socket = read_request(environ), None
    try:
        if not _is_allowed(environ, [origins] if isinstance(origins, str) else origins):
            return _refusal(403, "foreign_origin", "This Origin is not among the allowed origins.")
        socket = _server_socket(environ, heartbeat, timeout, max_client_bytes)
    except ConfigurationError:
        raise
    except ValueError as error:
        return _refusal(400, "bad_handshake", f"This is not a WebSocket handshake. {error}.")
    finally:
        if socket is None:
            _abandon(request, what)
    check_server(environ)
    return Upgrade(socket, what, request, context)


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


def _server_socket(
    environ: Environ, heartbeat: float, timeout: float, max_client_bytes: int
) -> ServerSocket:
    if environ.get("REQUEST_METHOD") != "GET" or "HTTP_UPGRADE" not in environ:
        raise ValueError("Expected a GET with 'Upgrade: websocket'")
    sock = environ.get("gunicorn.socket") or environ.get("werkzeug.socket")
    if sock is None:
        raise ConfigurationError(
            "A WebSocket needs the request's socket, which only gunicorn and Flask's development "
            "server give. Run one of them, or use sse_response."
        )
    headers = [
        (name.encode(), environ[key].encode("latin-1"))
        for name in _REQUEST_HEADERS
        if (key := "HTTP_" + name.upper().replace("-", "_")) in environ
    ]
    return ServerSocket(sock, headers, heartbeat, timeout, max_client_bytes)


def _refusal(status: int, code: str, message: str) -> Answer:
    headers = {"Content-Type": "application/json", "Sec-WebSocket-Version": "13"}
    return Answer(status, headers, error_body(code, message))
