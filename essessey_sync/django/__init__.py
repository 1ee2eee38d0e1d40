"""The Django integration."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import tzinfo
from typing import Any, Unpack

from essessey_sync import sse
from essessey_sync.core.extras import needs_extra
from essessey_sync.core.process import PerProcess
from essessey_sync.errors import ConfigurationError, EssesseyError
from essessey_sync.hub import startup
from essessey_sync.hub.host import Host, Request
from essessey_sync.hub.hub import Hub, Store, lazy_runtime
from essessey_sync.hub.runtime import Runtime
from essessey_sync.hub.settings import CALLBACKS, Options, Settings
from essessey_sync.wsgi.answer import (
    ERROR_STATUSES,
    Answer,
    client_answer,
    error_answer,
    stream_answer,
)
from essessey_sync.wsgi.reader import Streamable
from essessey_sync.wsgi.request import read_request

with needs_extra("django"):
    from asgiref.sync import sync_to_async
    from django.conf import settings
    from django.core.handlers.asgi import ASGIRequest
    from django.core.signals import setting_changed
    from django.db import connections
    from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
    from django.urls import get_resolver
    from django.utils import timezone, translation
    from django.utils.deprecation import MiddlewareMixin
    from django.utils.module_loading import import_string

    from essessey_sync.django.transactions import after_commit

_request: ContextVar[Request | None] = ContextVar("essessey_request", default=None)


class DjangoHub(Hub):
    """A hub that looks after database connections and waits for the view's commit.

    `settings.ESSESSEY` is read at first use. It wins over the keywords here, so that a test or a
    deployment can override the code. `HubMiddleware` must be in `MIDDLEWARE`.
    """

    def __init__(self, store: Store = "memory://", **options: Unpack[Options]) -> None:
        self._defaults: dict[str, Any] = {"store": store, **options}
        self._configured = PerProcess(self._configure)
        setting_changed.connect(self._reconfigure)
        startup.on_worker_start(self.wake)

    def runtime(self) -> Runtime:
        return self._configured.get()

    def _configure(self) -> Runtime:
        middleware = (import_string(path) for path in settings.MIDDLEWARE or ())
        if not any(isinstance(m, type) and issubclass(m, HubMiddleware) for m in middleware):
            raise ConfigurationError(
                'Add "essessey_sync.django.HubMiddleware" to MIDDLEWARE. It turns hub errors '
                "into HTTP answers, and keeps a reconnect from running the model again."
            )
        given = {name.lower(): value for name, value in getattr(settings, "ESSESSEY", {}).items()}
        options = self._defaults | given
        for name in CALLBACKS:
            if isinstance(options.get(name), str):
                options[name] = import_string(options[name])
        store = options.pop("store")
        return lazy_runtime(store, Settings.from_options(options), _DjangoHost()).get()

    def _reconfigure(self, setting: str, **_: object) -> None:
        """Follow `override_settings`."""
        if setting == "ESSESSEY":
            if self._configured.peek() is not None:
                self.close(0)
            self._configured = PerProcess(self._configure)


class HubMiddleware(MiddlewareMixin):
    """Shows the hub the request, and answers for the hub's errors. It never touches a body."""

    def __init__(self, get_response: Any) -> None:
        super().__init__(get_response)
        startup.on_worker_start(self._import_views)

    def _import_views(self) -> object:
        """Django would import them, and with them the hubs, only at the first request."""
        return get_resolver().url_patterns

    def process_request(self, request: HttpRequest) -> None:
        _request.set(read_request(request.META))

    def process_response(self, request: HttpRequest, response: Any) -> Any:
        _request.set(None)
        return response

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponseBase | None:
        if isinstance(error, EssesseyError) and isinstance(error, tuple(ERROR_STATUSES)):
            return _response(request, error_answer(request.META, error))
        return None


class _DjangoHost(Host):
    def context(self) -> AbstractContextManager[object]:
        # Django keeps these two for each thread, so a copy of the context variables lacks them.
        return _in_thread(translation.get_language(), timezone.get_current_timezone())

    def request(self) -> Request | None:
        return _request.get()

    def after_commit(self, committed: Callable[[], None], rolled_back: Callable[[], None]) -> bool:
        return after_commit(committed, rolled_back)


@contextmanager
def _in_thread(language: str | None, zone: tzinfo) -> Iterator[None]:
    is_active = language == translation.get_language()  # Activating one loads its catalogue.
    try:
        with (
            nullcontext() if is_active else translation.override(language),
            timezone.override(zone),
        ):
            yield
    finally:
        release_connections()


def release_connections() -> None:
    """Close this thread's database connections that are not in a transaction. They reopen."""
    for db in connections.all(initialized_only=True):
        if not db.in_atomic_block:
            db.close()


def sse_response(
    request: HttpRequest,
    turn_or_source: Streamable,
    *,
    resume_url: str | None = None,
    dialect: str | None = None,
) -> HttpResponseBase:
    """Stream a turn from the request's resume point, or any source of events. None gives 204.

    `resume_url` tells a client that started with a POST where to reconnect. With
    `dialect="ai-sdk"` the turn is sent from its start, as the Vercel AI SDK's UI message stream.
    """
    context = _DjangoHost().context
    answer = stream_answer(
        request.META, turn_or_source, context=context, resume_url=resume_url, dialect=dialect
    )
    return _response(request, answer)


def client_js(request: HttpRequest) -> HttpResponseBase:
    """A view that serves the browser client."""
    return _response(request, client_answer())


def _response(request: HttpRequest, answer: Answer) -> HttpResponseBase:
    status, headers, body = answer
    if isinstance(body, bytes):
        return HttpResponse(body, status=status, headers=headers)
    is_asgi = isinstance(getattr(request, "_request", request), ASGIRequest)  # DRF wraps it.
    return EventStreamResponse(
        _AsyncBody(body) if is_asgi else body, status=status, headers=headers
    )


class EventStreamResponse(StreamingHttpResponse):
    """Lets go of the request's database connections once the server starts to send."""

    _iterator: Any

    def __iter__(self) -> Iterator[bytes]:
        if not getattr(self._iterator, "detached", False):  # Then the request is over at once.
            release_connections()
        return super().__iter__()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        await sync_to_async(release_connections)()
        async for chunk in super().__aiter__():
            yield chunk


class _AsyncBody:
    """Under ASGI, Django would collect a sync iterator whole. Each body reads on its own thread."""

    def __init__(self, body: sse.Body) -> None:
        self._body = body
        self._thread = ThreadPoolExecutor(1, "essessey-asgi")

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        try:
            chunk = await asyncio.wrap_future(self._thread.submit(lambda: next(self._body, None)))
        except BaseException:
            self.close()
            raise
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    def close(self) -> None:
        self._body.close()
        self._thread.shutdown(wait=False)
