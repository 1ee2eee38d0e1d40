"""SSE and errors as Flask responses."""

import functools
from collections.abc import Iterable
from typing import Any

from essessey_sync import sse
from essessey_sync.core.extras import needs_extra
from essessey_sync.dialects import Dialect
from essessey_sync.errors import EssesseyError
from essessey_sync.flask.host import current_host
from essessey_sync.message.hidden import Hide
from essessey_sync.wsgi.answer import (
    Answer,
    error_answer,
    stream_answer,
)
from essessey_sync.wsgi.reader import Streamable

with needs_extra("flask"):
    from flask import Response, current_app, request


def sse_response(
    turn_or_source: Streamable,
    *,
    resume_url: str | None = None,
    dialect: str | Dialect | None = None,
    hide: Hide | None = None,
) -> Response:
    """Stream a turn from the request's resume point, or any source of events. None gives 204.

    `resume_url` tells a client that started with a POST where to reconnect. `dialect` is
    another client's protocol: a name such as `"ai-sdk"`, or a `Dialect`. `hide` takes the place
    of the hub's.
    """
    context = current_host().context
    return make_response(
        stream_answer(
            request.environ,
            turn_or_source,
            context=context,
            resume_url=resume_url,
            dialect=dialect,
            hide=hide,
        )
    )


def error_response(error: EssesseyError) -> Response:
    return make_response(error_answer(request.environ, error))


def make_response(answer: Answer) -> Response:
    plain: Any = current_app.response_class
    streams = isinstance(answer.body, sse.Body)
    kind = _streaming_class(plain) if streams else plain
    response: Response = kind(answer.body, answer.status, answer.headers)
    if isinstance(answer.body, sse.Body):
        response.call_on_close(answer.body.close)  # Even if a hook replaces the body.
    return response


@functools.cache
def _streaming_class(base: Any) -> Any:
    """Derive from the app's own class, which Flask would otherwise force on the response."""

    class EventStreamResponse(base):  # type: ignore[misc]
        def get_app_iter(self, environ: Any) -> Iterable[bytes]:
            body = self.response
            is_sent = self.status_code == 200 and environ["REQUEST_METHOD"] != "HEAD"
            if type(body) is not sse.Body or not is_sent:
                wrapped: Iterable[bytes] = super().get_app_iter(environ)
                return wrapped
            # Bare, so that our gunicorn worker can tell that nothing has touched it.
            body.call_on_close(self.close)
            return body

    return EventStreamResponse
