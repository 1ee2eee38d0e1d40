"""The worker: how it starts, and how it stops."""

import resource
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from essessey_sync.core.threads import start_thread
from essessey_sync.gunicorn import internals
from essessey_sync.gunicorn.streams import Handover, Streams
from essessey_sync.hub import shutdown, startup
from essessey_sync.wsgi.request import WORKER, Environ

_WANTED_DESCRIPTORS = 65_536
_RESERVED_DESCRIPTORS = 4096  # For requests, upstream calls, databases and files.
_POLL_SECONDS = 0.1
_QUIT_SECONDS = 1.0


class Worker(internals.Base):
    """gunicorn's threaded worker, which hands each turn's stream to one selector thread."""

    def wrap_app(self, app: Any) -> Callable[[Environ, Any], Iterable[bytes]]:
        limit = _raise_descriptor_limit()
        # Streams take the high numbers, which leaves those under 1024 to code that uses select().
        reserved = min(limit // 2, _RESERVED_DESCRIPTORS)
        self.limit_connections(reserved // 2)
        descriptors = range(reserved, limit - self.cfg.threads)
        self._streams = Streams(
            self.request_threads, descriptors, self.cfg.worker_connections, self.log.warning
        )

        def serve(environ: Environ, start_response: Any) -> Iterable[bytes]:
            self.check_request_limit()
            handover = environ[WORKER] = Handover(self._streams, start_response)
            return handover.finish(environ, app(environ, start_response))

        return serve

    def _has_streams(self) -> bool:
        return self._streams.on_pump > 0

    def run(self) -> None:
        startup.start_worker()
        requests_over = threading.Event()

        def has_requests() -> bool:
            return not requests_over.is_set()

        def drain() -> None:
            while self.alive and not requests_over.wait(_POLL_SECONDS):
                pass
            self.shift.begin_draining()
            self.wake_arbiter()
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
        finally:
            self.request_threads.shutdown()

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
