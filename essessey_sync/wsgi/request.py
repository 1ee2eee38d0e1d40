"""What we read from a WSGI environ, or from Django's `META` under ASGI."""

import functools
import logging
from collections.abc import MutableMapping
from typing import Any
from urllib.parse import parse_qs

from essessey_sync.hub.host import Request

logger = logging.getLogger(__name__)

Environ = MutableMapping[str, Any]

_STARTED = "essessey.started"

# What our gunicorn worker puts in the environ:
HAS_ROOM = "essessey.has_room"  # A function that says whether it can hold another stream.
STREAMS_A_TURN = "essessey.streams_a_turn"  # A function to call, so that it looks at the body.


def read_request(environ: Environ) -> Request:
    method = environ.get("REQUEST_METHOD", "GET").upper()
    last_event_id = environ.get("HTTP_LAST_EVENT_ID", "").strip()
    if not last_event_id and "last_event_id" in (query := environ.get("QUERY_STRING", "")):
        last_event_id = parse_qs(query).get("last_event_id", [""])[0].strip()
    # Django's test client and its ASGI handler always claim several processes, and name no server.
    is_real_server = "SERVER_SOFTWARE" in environ or "uwsgi.version" in environ
    return Request(
        method=method,
        last_event_id=last_event_id or None,
        from_event_source=(
            method == "GET" and "text/event-stream" in environ.get("HTTP_ACCEPT", "").lower()
        ),
        has_sibling_workers=is_real_server and bool(environ.get("wsgi.multiprocess")),
        started=environ.setdefault(_STARTED, set()),
    )


def warn_of_sync_worker(environ: Environ) -> None:
    if "gunicorn.socket" in environ and not environ.get("wsgi.multithread"):
        _warn_once()


@functools.cache
def _warn_once() -> None:
    logger.warning(
        "On gunicorn's sync worker one stream blocks the whole worker, and is killed at --timeout. "
        "Run: gunicorn -k essessey_sync.gunicorn.Worker --threads 8"
    )
