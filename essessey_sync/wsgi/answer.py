"""The HTTP answer for a turn, a source or one of the hub's errors."""

import logging
import random
import time
from collections.abc import Iterable
from importlib.resources import files
from typing import NamedTuple

from essessey_sync import sse
from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import encode
from essessey_sync.core.protocols import close_if_closable
from essessey_sync.dialects import Dialect, find_dialect
from essessey_sync.errors import (
    BadAnswer,
    CannotResume,
    EssesseyError,
    Recovering,
    StoreUnavailable,
    TooLong,
    TooManyOwnerTurns,
    TooManyReaders,
    TurnInProgress,
    TurnNotFound,
    TurnSuperseded,
    Unavailable,
)
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.host import Request
from essessey_sync.hub.turn import NoTurn, Turn
from essessey_sync.hub.watch import Watch
from essessey_sync.message.hidden import Hide
from essessey_sync.message.publisher import Context
from essessey_sync.wsgi.reader import Streamable, check_streamable, is_started_by, open_reader
from essessey_sync.wsgi.request import Environ, admit_stream, read_request

logger = logging.getLogger(__name__)

ERROR_STATUSES: dict[type[EssesseyError], int] = {
    BadAnswer: 400,
    TooLong: 400,
    TurnNotFound: 404,
    TurnInProgress: 409,
    TurnSuperseded: 409,
    CannotResume: 410,
    TooManyOwnerTurns: 429,
    Unavailable: 503,
}
_RETRY_SECONDS = 2
_RECOVERY_SECONDS = 0.25
_NO_STORE = {"Cache-Control": "no-store"}


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes | sse.Body


def stream_answer(
    environ: Environ,
    what: Streamable,
    *,
    context: Context,
    resume_url: str | None,
    dialect: str | Dialect | None = None,
    hide: Hide | None = None,
) -> Answer:
    """Answer with a turn from its resume point, or with any source."""
    check_streamable(what)
    request = read_request(environ)
    dialect = find_dialect(dialect)
    headers = {**sse.HEADERS, **(dialect.headers if dialect else {})}
    if resume_url:
        headers["Content-Location"] = resume_url
    try:
        if isinstance(what, NoTurn) and request.method == "HEAD":
            source: Iterable[Event] | None = []
        else:
            source = open_reader(
                request, what, context, dialect=dialect, hide=hide, has_resume_url=bool(resume_url)
            )
        if source is None:
            source = list(dialect.nothing_to_send()) if dialect else []
            if not source:
                return Answer(204, dict(_NO_STORE), b"")
        body = _body(environ, request, what, source)
    except (CannotResume, Unavailable) as error:
        return error_answer(environ, error)
    if isinstance(what, Turn | Watch):
        headers |= _resuming_headers(what, body.heartbeat)
    if request.method == "HEAD":
        body.close()  # Django would run it to its end.
    return Answer(200, headers, body)


def _resuming_headers(what: Turn | Watch, heartbeat: float) -> dict[str, str]:
    """Tell a client when silence means a dead connection, and if a lost POST began this turn."""
    headers = {"Essessey-Heartbeat": f"{heartbeat:g}"}
    if isinstance(what, Turn):
        headers["Essessey-Age"] = f"{max(0, time.time() - what.started_at.timestamp()):.3f}"
    return headers | {"Access-Control-Expose-Headers": ", ".join(["Content-Location", *headers])}


def _body(
    environ: Environ, request: Request, what: Streamable, source: Iterable[Event]
) -> sse.Body:
    cursor = source if isinstance(what, Turn | Watch) and isinstance(source, Cursor) else None
    try:
        if not isinstance(source, list):  # That is sent at once.
            admit_stream(environ, cursor, limited=not is_started_by(request, what))
    except TooManyReaders:
        close_if_closable(source)
        raise
    return sse.body(cursor, heartbeat=cursor.settings.heartbeat) if cursor else sse.body(source)


def error_body(code: str, message: str) -> bytes:
    body = encode({"type": "error", "error": {"type": code, "message": message}})
    return body.replace(b"<", rb"\u003c")  # htmx 4 reads any reply as HTML, whatever its type.


def error_answer(environ: Environ, error: EssesseyError) -> Answer:
    """Answer for an error that is one of `ERROR_STATUSES`."""
    message = str(error)
    resumable = isinstance(error, TooManyReaders | Recovering)
    if isinstance(error, StoreUnavailable):
        logger.error("A request was refused: %s", error)
        message = "The store is unavailable."  # The cause names hosts and paths.
        resumable = not error.while_starting
    if resumable and read_request(environ).from_event_source:
        # Any other status would stop an EventSource for good. The jitter spreads the retries.
        seconds = _RECOVERY_SECONDS if isinstance(error, Recovering) else _RETRY_SECONDS
        return Answer(200, dict(sse.HEADERS), sse.frame_retry(seconds * random.uniform(1, 2)))
    status = next(status for kind, status in ERROR_STATUSES.items() if isinstance(error, kind))
    headers = {"Content-Type": "application/json", **_NO_STORE}
    if status in (429, 503):
        headers["Retry-After"] = str(_RETRY_SECONDS)
    return Answer(status, headers, error_body(error.code, message))


def client_answer() -> Answer:
    """Answer with the browser client."""
    script = files("essessey_sync").joinpath("static", "essessey", "client.js").read_bytes()
    headers = {"Content-Type": "text/javascript; charset=utf-8", "Cache-Control": "max-age=300"}
    return Answer(200, headers, script)
