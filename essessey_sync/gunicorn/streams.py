"""Where each stream of a worker goes: to the pump, to a thread of its own, or away."""

import errno
import math
from collections.abc import Callable, Iterable
from contextlib import closing
from http import HTTPStatus
from typing import Any

from essessey_sync import sse
from essessey_sync.core.process import PerProcess
from essessey_sync.core.protocols import close_if_closable
from essessey_sync.errors import TooManyReaders
from essessey_sync.gunicorn import internals
from essessey_sync.gunicorn.pump import Pump
from essessey_sync.gunicorn.reader_socket import ReaderSocket
from essessey_sync.gunicorn.reader_websocket import ReaderWebSocket
from essessey_sync.gunicorn.request_threads import RequestThreads
from essessey_sync.gunicorn.unwrap import innermost, name_of
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.settings import Settings
from essessey_sync.wsgi.answer import error_answer
from essessey_sync.wsgi.request import Environ, WebSocket


class Streams:
    """The room that a worker has for streams. Request threads share it."""

    def __init__(
        self,
        threads: RequestThreads,
        descriptors: range,
        max_threads: int,
        warn: Callable[..., None],
    ) -> None:
        self.pump = PerProcess(Pump)
        self._threads = threads
        self._descriptors = descriptors
        self._max_threads = max_threads
        self._warn = warn
        self._explained: set[str] = set()

    @property
    def on_pump(self) -> int:
        pump = self.pump.peek()
        return 0 if pump is None else pump.size

    def require_room(self, *, limited: bool) -> None:
        if limited and not self._has_room():
            raise TooManyReaders("This worker has no descriptors left for another reader.")

    def prepare_swap(self, environ: Environ, obstacle: str | None) -> internals.SocketSwap | None:
        """Return the means to take the request's socket, or else log why there are none."""
        if obstacle is None and self._has_room():
            try:
                self.pump.get()
                return internals.SocketSwap(environ, self._descriptors.start)
            except OSError as error:  # The application may have more than its share.
                if error.errno not in (errno.EMFILE, errno.ENFILE):
                    raise
        self.explain(obstacle or "the worker is near its descriptor limit")
        return None

    def keep_thread(self, *, limited: bool) -> None:
        """Give the calling request's thread to its stream, and its place to other requests."""
        if not self._threads.step_aside(self._max_threads if limited else math.inf):
            raise TooManyReaders(f"{self._max_threads} streams already hold a thread each.")

    def explain(self, cause: str) -> None:
        if cause not in self._explained:
            self._explained.add(cause)
            self._warn("Streams are each holding a thread, because %s.", cause)

    def _has_room(self) -> bool:
        return self.on_pump + self._threads.streams < len(self._descriptors)


class Handover:
    """One request on our worker. It is the `Worker` of wsgi/request.py."""

    __slots__ = ("_cursor", "_late_wrapper", "_limited", "_start_response", "_streams")

    def __init__(self, streams: Streams, start_response: Any) -> None:
        self._streams = streams
        self._start_response = start_response
        self._cursor: Cursor | None = None
        self._limited = True
        self._late_wrapper = ""  # What the app returned, if no view had made a stream by then.

    def admit(self, environ: Environ, cursor: Cursor | None, *, limited: bool) -> None:
        self._streams.require_room(limited=limited)
        self._cursor, self._limited = cursor, limited
        if cursor is None:
            self._keep_thread(environ)
        elif self._late_wrapper:
            cause = f"{self._late_wrapper} calls the view only once the response is being read"
            self._streams.explain(cause)
            self._keep_thread(environ)

    def take(self, environ: Environ, websocket: WebSocket | None, *, limited: bool) -> bool:
        self._streams.require_room(limited=limited)
        if websocket is not None:
            obstacle = internals.socket_obstacle(environ, self._start_response)
            if (swap := self._streams.prepare_swap(environ, obstacle)) is not None:
                with closing(swap):
                    self._streams.pump.get().add(ReaderWebSocket(swap.take(), websocket))
                return True
        self._streams.keep_thread(limited=limited)
        return False

    def finish(self, environ: Environ, result: Iterable[bytes]) -> Iterable[bytes]:
        """Take what the app returned, and return what gunicorn is to send."""
        if self._cursor is None:
            self._late_wrapper = name_of(result)
            return result
        try:
            if not self._take_over(environ, result, self._cursor):
                self._keep_thread(environ)
        except TooManyReaders as refusal:
            return self._refuse(environ, result, refusal)
        except BaseException:
            close_if_closable(result)
            raise
        return result

    def _take_over(self, environ: Environ, result: Iterable[bytes], cursor: Cursor) -> bool:
        """Afterwards the body is empty, so gunicorn and the wrappers finish the request at once."""
        if (log := cursor.log) is None:
            return True  # A hook has closed the stream, and answers something else.
        body = innermost(result, cursor.settings.trusted_wrappers)
        if type(body) is sse.Body and body.source is cursor and not body.started:
            obstacle = internals.socket_obstacle(environ, self._start_response)
            obstacle = obstacle or internals.response_obstacle(self._start_response)
        else:
            obstacle = (
                f"{name_of(body)} wraps the body, and may change it. If it passes every byte on "
                "as it is, add that name to the hub's trusted_wrappers"
            )
        if (swap := self._streams.prepare_swap(environ, obstacle)) is None:
            return False
        with closing(swap):
            chunked = internals.send_stream_headers(self._start_response)
            body.detach()
            connection = ReaderSocket(swap.take(), chunked, cursor, log, sse.frame)
        self._streams.pump.get().add(connection)
        return True

    def _keep_thread(self, environ: Environ) -> None:
        self._streams.keep_thread(limited=self._limited)
        settings = Settings if self._cursor is None else self._cursor.settings
        internals.limit_stalls(environ, settings.stall_timeout)

    def _refuse(
        self, environ: Environ, result: Iterable[bytes], refusal: TooManyReaders
    ) -> Iterable[bytes]:
        """Replace a response that the middleware has seen. What that added, such as CORS, stays."""
        earlier = internals.withdraw_headers(self._start_response)
        if earlier is None:
            self._streams.keep_thread(limited=False)
            return result
        close_if_closable(result)
        status, headers, body = error_answer(environ, refusal)
        assert isinstance(body, bytes)
        replaced = "content-", *(name.lower() for name in headers)
        kept = [header for header in earlier if not header[0].lower().startswith(replaced)]
        self._start_response(f"{status} {HTTPStatus(status).phrase}", [*kept, *headers.items()])
        return [body]
