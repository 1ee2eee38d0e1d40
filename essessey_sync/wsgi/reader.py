"""Opening what a view passed for the request's reader, the same way for SSE and WebSocket."""

from collections.abc import Iterable
from functools import partial

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import close_if_closable
from essessey_sync.dialects.base import Dialect
from essessey_sync.dialects.sources import translated
from essessey_sync.dialects.translation import Form
from essessey_sync.errors import UnsupportedFormat
from essessey_sync.hub import continuing
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.host import Request
from essessey_sync.hub.turn import Turn
from essessey_sync.hub.watch import Watch
from essessey_sync.message.hidden import Hide, hidden_words
from essessey_sync.message.joining import carried_events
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
    dialect: Dialect | None = None,
    hide: Hide | None = None,
    has_resume_url: bool = False,
) -> Iterable[Event] | None:
    """Return the events to send, or None if there will be none.

    A `hide` of None is the hub's. `context` is for a spawn, and for a dialect that is not quick.
    """
    form = Form(dialect, _default_hide(what) if hide is None else hidden_words(hide))
    if isinstance(what, Turn):
        return _open_turn(request, what, form, context, has_resume_url)
    if isinstance(what, Watch):
        if not form.resumes:
            raise UnsupportedFormat(
                "A watch needs our wire, or a dialect whose client reconnects by itself."
            )
        cursor = what.open_cursor(request.last_event_id, form.hidden)
        cursor.resumable = True
        return what.runtime.views.of_watch(cursor, Form(dialect), context)
    if what is None or repeats_a_spawn(request, what):
        close_if_closable(what)
        return None
    if isinstance(what, SpawnedTurn):
        what.use_context(context)
    if isinstance(what, Cursor) and what.log is not None and form.hidden and form.dialect is None:
        return translated(what, form, what.log.events[: what.position])  # Which blocks are hidden.
    return translated(what, form)


def _default_hide(what: Streamable) -> frozenset[str]:
    if isinstance(what, Turn | Watch):
        return what.runtime.settings.hide
    return what.settings.hide if isinstance(what, Cursor) else frozenset()


def _open_turn(
    request: Request, turn: Turn, form: Form, context: Context, has_resume_url: bool
) -> Cursor | None:
    # The request that started a turn is never refused, or its client would start another.
    is_start = is_started_by(request, turn)
    after = request.last_event_id if form.resumes and not is_start else None
    cursor = turn.open_cursor(after, limited=not is_start)
    if (log := cursor.log) is None:
        return None
    cursor.resumable = form.resumes and (
        has_resume_url or (request.method == "GET" and not is_start)
    )
    if is_start and not form.resumes and request.method != "GET":
        cursor.position = carried_events(log.events[:1])  # Its client has the earlier parts.
    runtime = turn.runtime
    return runtime.views.of_turn(cursor, form, context, partial(continuing.next_log, runtime))
