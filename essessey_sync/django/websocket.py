"""A WebSocket as a Django response."""

from collections.abc import Iterable, Iterator

from essessey_sync.core.extras import needs_extra
from essessey_sync.django.host import DjangoHost, release_connections
from essessey_sync.django.responses import make_response
from essessey_sync.message.hidden import Hide
from essessey_sync.wsgi.answer import Answer
from essessey_sync.wsgi.reader import Streamable
from essessey_sync.wsgi.websocket import MAX_CLIENT_BYTES, TIMEOUT, Upgrade, websocket_answer

with needs_extra("django"):
    from django.http import HttpRequest, HttpResponse, HttpResponseBase


def websocket_response(
    request: HttpRequest,
    turn_or_source: Streamable,
    *,
    hide: Hide | None = None,
    origins: Iterable[str] = (),
    timeout: float = TIMEOUT,
    max_client_bytes: int = MAX_CLIENT_BYTES,
) -> HttpResponseBase:
    """Like `sse_response`, over a WebSocket. It runs on gunicorn and `runserver`, not under ASGI.

    Pages of another origin are refused unless it is in `origins`. A client has `timeout` seconds
    to read or to answer a ping, and may send `max_client_bytes` between pings, which are ignored.
    """
    answer = websocket_answer(
        request.META,
        turn_or_source,
        context=DjangoHost().context,
        hide=hide,
        origins=origins,
        timeout=timeout,
        max_client_bytes=max_client_bytes,
    )
    return make_response(request, answer) if isinstance(answer, Answer) else _Upgrading(answer)


class _Upgrading(HttpResponse):
    """To middleware it is an empty response, so nothing compresses or wraps it."""

    status_code = 101

    def __init__(self, upgrade: Upgrade) -> None:
        super().__init__()
        self._upgrade = upgrade

    def __iter__(self) -> Iterator[bytes]:
        if self.status_code != 101:  # A middleware has refused the request.
            return super().__iter__()
        cookies = [("Set-Cookie", cookie.OutputString()) for cookie in self.cookies.values()]
        return self._upgrade.serve([*self.items(), *cookies], release_connections)

    def close(self) -> None:
        try:
            self._upgrade.close()
        finally:
            super().close()
