"""SSE as a Django response."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from essessey_sync import sse
from essessey_sync.core.extras import needs_extra
from essessey_sync.dialects import Dialect
from essessey_sync.django.host import DjangoHost, release_connections
from essessey_sync.message.hidden import Hide
from essessey_sync.wsgi.answer import (
    Answer,
    client_answer,
    stream_answer,
)
from essessey_sync.wsgi.reader import Streamable

with needs_extra("django"):
    from asgiref.sync import SyncToAsync, sync_to_async
    from django.core.handlers.asgi import ASGIRequest
    from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse


def sse_response(
    request: HttpRequest,
    turn_or_source: Streamable,
    *,
    resume_url: str | None = None,
    dialect: str | Dialect | None = None,
    hide: Hide | None = None,
) -> HttpResponseBase:
    """Stream a turn from the request's resume point, or any source of events. None gives 204.

    `resume_url` tells a client that started with a POST where to reconnect. `dialect` is
    another client's protocol: a name such as `"ai-sdk"`, or a `Dialect`. `hide` takes the place
    of the hub's.
    """
    context = DjangoHost().context
    answer = stream_answer(
        request.META,
        turn_or_source,
        context=context,
        resume_url=resume_url,
        dialect=dialect,
        hide=hide,
    )
    return make_response(request, answer)


def client_js(request: HttpRequest) -> HttpResponseBase:
    """A view that serves the browser client."""
    return make_response(request, client_answer())


def make_response(request: HttpRequest, answer: Answer) -> HttpResponseBase:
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
    """Under ASGI, Django would collect a sync iterator whole."""

    def __init__(self, body: sse.Body) -> None:
        self._body = body

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        # A server's request has a thread of its own until it ends. A test client's shares one.
        has_own_thread = SyncToAsync.thread_sensitive_context.get(None) is not None
        read = sync_to_async(lambda: next(self._body, None), thread_sensitive=has_own_thread)
        try:
            chunk = await read()
        except BaseException:
            self.close()
            raise
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    def close(self) -> None:
        self._body.close()
