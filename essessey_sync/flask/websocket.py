"""A WebSocket as a Flask response."""

import functools
from collections.abc import Iterable
from typing import Any

from essessey_sync.core.extras import needs_extra
from essessey_sync.flask.host import current_host
from essessey_sync.flask.responses import make_response
from essessey_sync.message.hidden import Hide
from essessey_sync.wsgi.answer import Answer
from essessey_sync.wsgi.reader import Streamable
from essessey_sync.wsgi.websocket import MAX_CLIENT_BYTES, TIMEOUT, websocket_answer

with needs_extra("flask"):
    from flask import Response, current_app, request
    from werkzeug.wsgi import ClosingIterator


def websocket_response(
    turn_or_source: Streamable,
    *,
    hide: Hide | None = None,
    origins: Iterable[str] = (),
    timeout: float = TIMEOUT,
    max_client_bytes: int = MAX_CLIENT_BYTES,
) -> Response:
    """Like `sse_response`, for a route with `websocket=True`.

    Pages of another origin are refused unless it is in `origins`. A client has `timeout` seconds
    to read or to answer a ping, and may send `max_client_bytes` between pings, which are ignored.
    """
    answer = websocket_answer(
        request.environ,
        turn_or_source,
        context=current_host().context,
        hide=hide,
        origins=origins,
        timeout=timeout,
        max_client_bytes=max_client_bytes,
    )
    if isinstance(answer, Answer):
        return make_response(answer)
    plain: Any = current_app.response_class
    response: Response = _upgrading_class(plain)(status=101)
    response.upgrade = answer  # type: ignore[attr-defined]
    response.call_on_close(answer.close)
    return response


@functools.cache
def _upgrading_class(base: Any) -> Any:
    class WebSocketResponse(base):  # type: ignore[misc]
        def get_app_iter(self, environ: Any) -> Iterable[bytes]:
            body: Iterable[bytes] = super().get_app_iter(environ)
            if self.status_code == 101:  # Otherwise a hook has refused the request.
                body = ClosingIterator(self.upgrade.serve(self.headers.items()), self.close)
            return body

    return WebSocketResponse
