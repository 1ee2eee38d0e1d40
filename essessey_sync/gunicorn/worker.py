"""The worker: which responses it takes over, and how it stops."""

import resource
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from essessey_sync import sse
from essessey_sync.core.process import PerProcess
from essessey_sync.core.protocols import close_if_closable
from essessey_sync.gunicorn import internals
from essessey_sync.gunicorn.pump import Pump
from essessey_sync.gunicorn.unwrap import innermost, name_of
from essessey_sync.hub import shutdown
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.run import start_thread
from essessey_sync.hub.runtime import wait_for
from essessey_sync.wsgi.request import HAS_ROOM, STREAMS_A_TURN

_WANTED_DESCRIPTORS = 65_536
_RESERVED_DESCRIPTORS = 4096  # For requests, upstream calls, databases and files.
_POLL_SECONDS = 0.1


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
            streams: list[bool] = []  # A list, so that a copy of the environ shares it.
            environ[STREAMS_A_TURN], environ[HAS_ROOM] = streams, self._has_room
            result = app(environ, start_response)
            if streams and environ["REQUEST_METHOD"] != "HEAD":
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

    def _has_room(self) -> bool:
        return self._held() < self._capacity

    def _take_over(self, environ: dict[str, Any], start_response: Any, result: Any) -> None:
        """Afterwards the body is empty, so gunicorn and the wrappers finish the request at once."""
        body = innermost(result)
        if type(body) is not sse.Body or body.started:
            return self._explain(f"{name_of(body)} wraps the body, and may change it")
        cursor = body.source
        if not isinstance(cursor, Cursor) or (log := cursor.log) is None:
            return None
        if (obstacle := internals.obstacle(environ, start_response)) is not None:
            return self._explain(obstacle)
        if not self._has_room():
            return self._explain("the worker is near its descriptor limit")
        pump = self._pump.get()
        fd, chunked = internals.take_socket(environ, start_response, self._reserved)
        body.detach()
        return pump.add(fd, chunked, cursor, log, body.encoding)

    def _explain(self, cause: str) -> None:
        if cause not in self._explained:
            self._explained.add(cause)
            self.log.warning("Streams are each holding a request thread, because %s.", cause)

    def run(self) -> None:
        requests_over = threading.Event()
        drain = start_thread("drain", lambda: self._drain(requests_over))
        try:
            super().run()
        except BaseException:  # QUIT, INT or ABRT: there is no grace.
            self._end_turns(1.0)
            raise
        requests_over.set()
        drain.join()

    def _drain(self, requests_over: threading.Event) -> None:
        """Once the worker is told to stop, give its turns the graceful timeout.

        This is a thread of its own because gunicorn spends that time waiting for its requests.
        """
        while self.alive and not requests_over.wait(_POLL_SECONDS):
            pass
        last_steps = min(3.0, self.cfg.graceful_timeout / 3)  # Before the arbiter's SIGKILL.
        deadline = time.monotonic() + self.cfg.graceful_timeout - last_steps
        while time.monotonic() < deadline:
            self.notify()
            runtimes = shutdown.runtimes()
            for runtime in runtimes:
                runtime.readers.release_followers()
            if requests_over.is_set() and not (self._held() or any(r.busy for r in runtimes)):
                break
            time.sleep(_POLL_SECONDS)
        self.notify()
        self._end_turns(last_steps * 0.8)

    def _end_turns(self, seconds: float) -> None:
        now = time.monotonic()
        for runtime in shutdown.runtimes():
            runtime.close(now, ending_seconds=seconds * 0.75)
        wait_for(lambda: not self._held(), now + seconds)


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
