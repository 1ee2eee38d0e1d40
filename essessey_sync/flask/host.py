"""What a hub needs from Flask."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from essessey_sync.core.extras import needs_extra
from essessey_sync.core.pooling import releasing_with
from essessey_sync.flask.sessions import ReadOnlyWatch
from essessey_sync.hub.host import Host, Request
from essessey_sync.wsgi.request import read_request

with needs_extra("flask"):
    from flask import Flask, current_app, has_request_context, request


_NO_REQUEST = (
    "Producers, tools and callbacks run outside the request. Read what they need from `request`, "
    "`session` or `current_user` in the view, and let them use those values."
)


class FlaskHost(Host):
    def __init__(self, app: Flask) -> None:
        self._app = app

    @contextmanager
    def context(self) -> Iterator[None]:
        with self._app.app_context(), releasing_with(self._session_releaser()):
            try:
                yield
            except (RuntimeError, AttributeError) as error:
                is_noted = _NO_REQUEST in getattr(error, "__notes__", ())
                if not is_noted and _wanted_the_request(error):
                    error.add_note(_NO_REQUEST)
                raise

    def request(self) -> Request | None:
        return read_request(request.environ) if has_request_context() else None

    def _session_releaser(self) -> Callable[[], None] | None:
        sessions = getattr(self._app.extensions.get("sqlalchemy"), "session", None)
        return ReadOnlyWatch(sessions()).release if callable(sessions) else None


def current_host() -> Host:
    return FlaskHost(current_app._get_current_object())  # type: ignore[attr-defined]


def _wanted_the_request(error: Exception) -> bool:
    if isinstance(error, AttributeError):  # Outside a request, Flask-Login's user is just None.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        return "'NoneType'" in str(error) and "current_user" in frame.f_code.co_names
    return str(error).startswith("Working outside of request context")
