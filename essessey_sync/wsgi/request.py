"""What we read from a WSGI environ, or from Django's `META` under ASGI."""

from collections.abc import MutableMapping
from typing import Any, NamedTuple, Protocol
from urllib.parse import parse_qs

from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.host import Request
from essessey_sync.ws.protocol import ServerProtocol
from essessey_sync.wsgi.close_codes import Farewell
from essessey_sync.wsgi.servers import check_server, has_sibling_workers

Environ = MutableMapping[str, Any]

WORKER = "essessey.worker"
_STARTED = "essessey.started"


class WebSocket(NamedTuple):
    """One that needs no thread. With no cursor, its protocol has been told how to close."""

    acceptance: bytes
    protocol: ServerProtocol
    cursor: Cursor | None
    farewell: Farewell


class Worker(Protocol):
    """What our gunicorn worker puts in each environ, under `WORKER`."""

    def admit(self, environ: Environ, cursor: Cursor | None, *, limited: bool) -> None: ...

    def take(self, environ: Environ, websocket: WebSocket | None, *, limited: bool) -> bool: ...


def admit_stream(environ: Environ, cursor: Cursor | None, *, limited: bool) -> None:
    """Tell the server that an event stream follows: a hub's, or with no cursor any other.

    Raises `TooManyReaders` if there is no room for one that is `limited`.
    """
    check_server(environ)
    worker: Worker | None = environ.get(WORKER)
    if worker is not None and environ["REQUEST_METHOD"] != "HEAD":
        worker.admit(environ, cursor, limited=limited)


def hand_over_websocket(environ: Environ, websocket: WebSocket | None, *, limited: bool) -> bool:
    """Returns False if the caller has to serve it. Raises as `admit_stream` does."""
    check_server(environ)
    worker: Worker | None = environ.get(WORKER)
    return worker is not None and worker.take(environ, websocket, limited=limited)


def read_request(environ: Environ) -> Request:
    method = environ.get("REQUEST_METHOD", "GET").upper()
    last_event_id = environ.get("HTTP_LAST_EVENT_ID", "").strip()
    if not last_event_id and "last_event_id" in (query := environ.get("QUERY_STRING", "")):
        last_event_id = parse_qs(query).get("last_event_id", [""])[0].strip()
    return Request(
        method=method,
        last_event_id=last_event_id or None,
        from_event_source=(
            method == "GET" and "text/event-stream" in environ.get("HTTP_ACCEPT", "").lower()
        ),
        has_sibling_workers=has_sibling_workers(environ),
        started=environ.setdefault(_STARTED, set()),
    )
