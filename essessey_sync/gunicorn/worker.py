"""The worker: which responses it takes over, and when it stops."""

import errno
import resource
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from essessey_sync import sse
from essessey_sync.core.process import PerProcess
from essessey_sync.core.protocols import close_if_closable
from essessey_sync.core.threads import start_thread
from essessey_sync.gunicorn import internals
from essessey_sync.gunicorn.pump import Pump
from essessey_sync.gunicorn.unwrap import innermost, name_of
from essessey_sync.hub import shutdown, startup
from essessey_sync.hub.cursor import Cursor
from essessey_sync.wsgi.request import HAS_ROOM, STREAMS_A_TURN

_WANTED_DESCRIPTORS = 65_536
_RESERVED_DESCRIPTORS = 4096  # For requests, upstream calls, databases and files.
_POLL_SECONDS = 0.1
_QUIT_SECONDS = 1.0
_NO_DESCRIPTOR = "the worker is near its descriptor limit"


class Worker(internals.Base):
    """gunicorn's threaded worker, which hands each turn's stream to one selector thread."""

    def wrap_app(self, app: Any) -> Callable[[dict[str, Any], Any], Any]:
        limit = _raise_descriptor_limit()
        # Streams take the high numbers, which leaves those under 1024 to code that uses select().
        self._reserved = min(limit // 2, _RESERVED_DESCRIPTORS)
        self._capacity: int = limit - self._reserved - self.cfg.threads
        self.limit_connections(self._reserved // 2)
        self._pump = PerProcess(Pump)
        self._explained: set[str] = set()

        def serve(environ: dict[str, Any], start_response: Any) -> Any:
            streams, wrapper = False, ""

            def on_stream() -> None:
                nonlocal streams
                streams = True
                if wrapper:  # It did not call the view until gunicorn began to read.
                    self._explain_wrapper(wrapper)

            environ[STREAMS_A_TURN], environ[HAS_ROOM] = on_stream, self._has_room
            result = app(environ, start_response)
            if not streams:
                wrapper = name_of(innermost(result))
            elif environ["REQUEST_METHOD"] != "HEAD":
                try:
                    self._take_over(environ, start_response, result)
                except BaseException:
                    close_if_closable(result)
                    raise
            return result

        return serve

    def _held(self) -> int:
        pump = self._pump.peek()
        return 0 if pump is None else pump.size

    def _has_streams(self) -> bool:
        return self._held() > 0

    def _has_room(self) -> bool:
        return self._held() < self._capacity

    def _take_over(self, environ: dict[str, Any], start_response: Any, result: Any) -> None:
        """Afterwards the body is empty, so gunicorn and the wrappers finish the request at once."""
        body = innermost(result)
        if type(body) is not sse.Body or body.started:
            return self._explain_wrapper(name_of(body))
        cursor = body.source
        if not isinstance(cursor, Cursor) or (log := cursor.log) is None:
            return None
        if (obstacle := internals.obstacle(environ, start_response)) is not None:
            return self._explain(obstacle)
        if not self._has_room():
            return self._explain(_NO_DESCRIPTOR)
        try:
            pump = self._pump.get()
            fd, chunked = internals.take_socket(environ, start_response, self._reserved)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            return self._explain(_NO_DESCRIPTOR)  # The application has more than its share.
        body.detach()
        return pump.add(fd, chunked, cursor, log, body.encoding)

    def _explain_wrapper(self, name: str) -> None:
        self._explain(f"{name} wraps the body, and may change it")

    def _explain(self, cause: str) -> None:
        if cause not in self._explained:
            self._explained.add(cause)
            self.log.warning("Streams are each holding a request thread, because %s.", cause)

    def run(self) -> None:
        startup.start_worker()
        requests_over = threading.Event()

        def has_requests() -> bool:
            return not requests_over.is_set()

        def drain() -> None:
            while self.alive and not requests_over.wait(_POLL_SECONDS):
                pass
            seconds = self.cfg.graceful_timeout
            self._stay_alive_for(partial(shutdown.drain, seconds, has_requests, self._has_streams))

        # On a thread, because gunicorn spends the graceful timeout waiting for its requests.
        draining = start_thread("drain", drain)
        try:
            super().run()
            requests_over.set()
            draining.join()
        except BaseException:  # QUIT, INT or ABRT: there is no grace.
            shutdown.end_all(_QUIT_SECONDS, self._has_streams)
            raise

    def _stay_alive_for(self, work: Callable[[], None]) -> None:
        """Keep telling the arbiter that we live, or it would kill the worker at `--timeout`."""
        working = start_thread("closer", work)
        while working.is_alive():
            self.notify()
            working.join(_POLL_SECONDS)


def _raise_descriptor_limit() -> int:
    """Raise the soft limit, which is often 1024, as far as the hard one allows. Return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED_DESCRIPTORS
    wanted = (
        _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    )
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
