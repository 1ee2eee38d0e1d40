"""Opening what a view passed for the request's reader, the same way for SSE and WebSocket."""

from collections.abc import Iterable

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import close_if_closable
from essessey_sync.hub.host import Request
from essessey_sync.hub.turn import Turn
from essessey_sync.hub.watch import Watch
from essessey_sync.message.publisher import Context
from essessey_sync.message.spawn import SpawnedTurn

Streamable = Turn | Watch | Iterable[Event] | None


def check_streamable(what: object) -> None:
    if callable(what) or isinstance(what, str | bytes):
        raise TypeError(
            f"Expected a turn or a source of events, and got {type(what).__name__}. "
            "Pass hub.start(produce, ...) or spawn(produce)."
        )


def is_started_by(request: Request, what: Streamable) -> bool:
    return isinstance(what, Turn) and what.id in request.started


def repeats_a_spawn(request: Request, what: Streamable) -> bool:
    """Whether this is a reconnect to a spawned turn, of which nothing is kept."""
    return isinstance(what, SpawnedTurn) and request.method == "GET" and bool(request.last_event_id)


def open_reader(
    request: Request,
    what: Streamable,
    context: Context,
    *,
    has_ids: bool = True,
    has_resume_url: bool = False,
) -> Iterable[Event] | None:
    """Return the events to send, or None if there will be none. `context` is for a spawn."""
    if isinstance(what, Turn):
        # The request that started a turn is never refused, or its client would start another.
        is_start = is_started_by(request, what)
        after = request.last_event_id if has_ids and not is_start else None
        cursor = what.open_cursor(after, limited=not is_start)
        cursor.resumable = has_ids and (
            has_resume_url or (request.method == "GET" and not is_start)
        )
        return None if cursor.log is None else cursor
    if isinstance(what, Watch):
        cursor = what.events(request.last_event_id)
        cursor.resumable = True
        return cursor
    if repeats_a_spawn(request, what):
        close_if_closable(what)
        return None
    if isinstance(what, SpawnedTurn):
        what.use_context(context)
    return what
