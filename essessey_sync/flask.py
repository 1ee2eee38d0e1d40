"""The Flask extension."""

import functools
import traceback
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Unpack

from essessey_sync import sse
from essessey_sync.core.extras import needs_extra
from essessey_sync.errors import ConfigurationError, EssesseyError
from essessey_sync.hub import startup
from essessey_sync.hub.host import Host, Request
from essessey_sync.hub.hub import Hub, Store, lazy_runtime
from essessey_sync.hub.runtime import Runtime
from essessey_sync.hub.settings import Options, Settings
from essessey_sync.wsgi.answer import (
    ERROR_STATUSES,
    Answer,
    client_answer,
    error_answer,
    stream_answer,
)
from essessey_sync.wsgi.reader import Streamable
from essessey_sync.wsgi.request import read_request

with needs_extra("flask"):
    from flask import Flask, Response, current_app, has_app_context, has_request_context, request
    from werkzeug.wsgi import ClosingIterator

_NO_REQUEST = (
    "Producers, tools and callbacks run outside the request. Read what they need from `request`, "
    "`session` or `current_user` in the view, and let them use those values."
)


class FlaskHub(Hub):
    """A hub whose producers and callbacks each run in a fresh app context.

    Settings come from `ESSESSEY_*` in the app's config, which wins over the keywords here, so that
    a test or a deployment can override the code. The app also gets error handlers for the hub's
    errors, and serves the browser client at /essessey/client.js.
    """

    def __init__(
        self,
        app: Flask | None = None,
        store: Store = "memory://",
        **options: Unpack[Options],
    ) -> None:
        if app is not None and not isinstance(app, Flask):
            raise TypeError("FlaskHub takes the app first: FlaskHub(app, store=...).")
        self._defaults: dict[str, Any] = {"store": store, **options}
        self._apps: weakref.WeakSet[Flask] = weakref.WeakSet()
        startup.on_worker_start(self.wake)
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        if "ESSESSEY" in app.config:
            raise ConfigurationError("In Flask each setting has a key, such as ESSESSEY_STORE.")
        options = self._defaults | app.config.get_namespace("ESSESSEY_")
        state = lazy_runtime(options.pop("store"), Settings.from_options(options), _FlaskHost(app))
        if "essessey" not in app.extensions:
            for kind in ERROR_STATUSES:
                app.register_error_handler(kind, _error_response)
            app.add_url_rule(
                "/essessey/client.js", "essessey_client", lambda: _response(client_answer())
            )
        app.extensions.setdefault("essessey", {})[self] = state
        self._apps.add(app)

    def wake(self) -> None:
        for app in list(self._apps):
            app.extensions["essessey"][self].get().ensure_keeper()

    def runtime(self) -> Runtime:
        apps = [current_app] if has_app_context() else list(self._apps)
        if len(apps) != 1 or self not in apps[0].extensions.get("essessey", ()):
            raise ConfigurationError(
                "This FlaskHub does not know which app it is in. Call hub.init_app(app), and if "
                "it serves several apps, use it inside `with app.app_context():`."
            )
        runtime: Runtime = apps[0].extensions["essessey"][self].get()
        return runtime


class _FlaskHost(Host):
    def __init__(self, app: Flask) -> None:
        self._app = app

    @contextmanager
    def context(self) -> Iterator[None]:
        with self._app.app_context():
            try:
                yield
            except (RuntimeError, AttributeError) as error:
                is_noted = _NO_REQUEST in getattr(error, "__notes__", ())
                if not is_noted and _wanted_the_request(error):
                    error.add_note(_NO_REQUEST)
                raise

    def request(self) -> Request | None:
        return read_request(request.environ) if has_request_context() else None


def _current_host() -> Host:
    return _FlaskHost(current_app._get_current_object())  # type: ignore[attr-defined]


def _wanted_the_request(error: Exception) -> bool:
    if isinstance(error, AttributeError):  # Outside a request, Flask-Login's user is just None.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        return "'NoneType'" in str(error) and "current_user" in frame.f_code.co_names
    return str(error).startswith("Working outside of request context")


def sse_response(
    turn_or_source: Streamable, *, resume_url: str | None = None, dialect: str | None = None
) -> Response:
    """Stream a turn from the request's resume point, or any source of events. None gives 204.

    `resume_url` tells a client that started with a POST where to reconnect. With
    `dialect="ai-sdk"` the turn is sent from its start, as the Vercel AI SDK's UI message stream.
    """
    context = _current_host().context
    return _response(
        stream_answer(
            request.environ, turn_or_source, context=context, resume_url=resume_url, dialect=dialect
        )
    )


def _error_response(error: EssesseyError) -> Response:
    return _response(error_answer(request.environ, error))


def _response(answer: Answer) -> Response:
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


def websocket_response(
    turn_or_source: Streamable,
    *,
    origins: Iterable[str] = (),
    timeout: float = 60.0,
    max_client_bytes: int = 16_384,
) -> Response:
    """Like `sse_response`, for a route with `websocket=True`. It holds the request's thread.

    Pages of another origin are refused unless it is in `origins`. A client has `timeout` seconds
    to read or to answer a ping, and may send `max_client_bytes` between pings, which are ignored.
    """
    from essessey_sync.wsgi.websocket import websocket_answer  # This needs the `ws` extra.

    answer = websocket_answer(
        request.environ,
        turn_or_source,
        context=_current_host().context,
        origins=origins,
        timeout=timeout,
        max_client_bytes=max_client_bytes,
    )
    if isinstance(answer, Answer):
        return _response(answer)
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
