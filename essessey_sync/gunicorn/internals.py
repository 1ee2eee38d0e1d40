"""Every use of gunicorn's internals. They are the same from version 23 to 27."""

import errno
import fcntl
import functools
import os
import signal
import socket
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from essessey_sync.core.extras import needs_extra
from essessey_sync.gunicorn.request_threads import RequestThreads
from essessey_sync.gunicorn.roster import Shift, choose_leavers

with needs_extra("gunicorn"):
    from gunicorn import util
    from gunicorn.arbiter import Arbiter
    from gunicorn.workers.gthread import ThreadWorker

_RESPONSE_PARTS = "force_close", "send_headers", "chunked", "headers_sent", "response_length"
_ARBITER_PARTS = "manage_workers", "reload", "kill_worker", "WORKERS", "_set_num_workers"


class Base(ThreadWorker):  # type: ignore[misc]
    """The threaded worker, with the few hooks that ours needs. The arbiter makes it, and forks."""

    max_requests: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.shift = Shift()
        self.request_threads = RequestThreads(self.cfg.threads)
        self._is_quitting = False
        self._request_limit = sys.maxsize
        if _teach_the_arbiter():  # Then it retires the worker, which serves until that happens.
            self._request_limit, self.max_requests = self.max_requests, sys.maxsize

    def wrap_app(self, app: Any) -> Any:
        raise NotImplementedError

    def load_wsgi(self) -> None:
        super().load_wsgi()
        self.wsgi: Any = self.wrap_app(self.wsgi)

    def get_thread_pool(self) -> RequestThreads:
        return self.request_threads

    @property
    def worker_connections(self) -> int:
        """gunicorn accepts no connection past this many, so streams must not use them up."""
        return self._connections + self.request_threads.streams

    @worker_connections.setter
    def worker_connections(self, count: int) -> None:
        self._connections = count

    def limit_connections(self, limit: int) -> None:
        if self._connections > limit:
            self._connections = limit
            self.max_keepalived = limit - self.cfg.threads

    def check_request_limit(self) -> None:
        if self.nr >= self._request_limit and self.shift.ask_for_relief():
            self.log.info("The worker has reached --max-requests, and asks to be replaced.")
            self.wake_arbiter()

    def wake_arbiter(self) -> None:
        if os.getppid() == self.ppid:
            with suppress(OSError):  # After --user it may not be allowed. It looks each second.
                os.kill(self.ppid, signal.SIGCHLD)

    def handle_request(self, req: Any, conn: Any) -> Any:
        try:
            return super().handle_request(req, conn)
        except TimeoutError as error:
            frames = traceback.walk_tb(error.__traceback__)
            if not any(frame.f_code is util.write.__code__ for frame, _ in frames):
                raise  # The application's own.
            # The reader has stalled. gunicorn's main loop would wait for it to close its side.
            with suppress(OSError):
                conn.sock.shutdown(socket.SHUT_RDWR)
            raise OSError(errno.EPIPE, "The reader has stalled") from None

    def handle_quit(self, sig: int, frame: Any) -> None:
        """Ctrl-C brings an INT and a QUIT. The second must not interrupt what the first began."""
        if not self._is_quitting:
            self._is_quitting = True
            super().handle_quit(sig, frame)


@functools.cache
def _teach_the_arbiter() -> bool:
    """Have the arbiter replace a worker when it stops serving, and not when it has drained.

    Left alone it counts draining workers as serving ones. After a HUP, version 24 and later also
    do nothing else until they are gone. Returns False for an arbiter that we do not know.
    """
    if not all(hasattr(Arbiter, part) for part in _ARBITER_PARTS):
        return False
    manage_workers, reload = Arbiter.manage_workers, Arbiter.reload

    def manage_serving_workers(arbiter: Any) -> None:
        workers = sorted(arbiter.WORKERS.values(), key=lambda worker: worker.age)
        ours = {worker.shift: worker.pid for worker in workers if isinstance(worker, Base)}
        wanted = arbiter.num_workers
        leavers = choose_leavers(list(ours), wanted)
        for shift in leavers:
            if not shift.is_draining:  # Again each time, since a booting worker misses signals.
                arbiter.kill_worker(ours[shift], signal.SIGTERM)
        arbiter._num_workers = wanted + sum(ours[each] in arbiter.WORKERS for each in leavers)
        try:
            manage_workers(arbiter)
        finally:
            arbiter._num_workers = wanted

    def reload_without_waiting(arbiter: Any) -> None:
        workers = list(arbiter.WORKERS.values())
        ages = {worker: worker.age for worker in workers if isinstance(worker, Base)}
        for worker in ages:
            worker.shift.is_dismissed = True
            worker.age = sys.maxsize  # It waits only for workers that are older than the HUP.
        reload(arbiter)
        for worker, age in ages.items():
            worker.age = age

    Arbiter.manage_workers, Arbiter.reload = manage_serving_workers, reload_without_waiting
    return True


def socket_obstacle(environ: Mapping[str, Any], start_response: Any) -> str | None:
    """Return why this request's socket cannot be taken over, if there is a reason."""
    if not _is_http_1(environ):
        return "the connection is HTTP/2"
    response = _known_response(start_response)
    if "gunicorn.socket" not in environ or response is None:
        return "this gunicorn's internals are not the ones we know"
    if type(environ["gunicorn.socket"]) is not socket.socket:
        return "gunicorn terminates TLS, or wraps its sockets"
    if type(response).__name__ != "Response":
        return "the connection was upgraded"
    if response.headers_sent:
        return "a middleware has already written to the response"
    return None


def response_obstacle(start_response: Any) -> str | None:
    """Return why an event stream's response is no longer one, if a middleware has changed it."""
    response = start_response.__self__
    if getattr(response, "status_code", None) != 200 or response.response_length is not None:
        return "a middleware changed the status or set a Content-Length"
    return None


def send_stream_headers(start_response: Any) -> bool:
    """Returns whether the body is chunked."""
    response = start_response.__self__
    response.force_close()
    response.send_headers()
    return bool(response.chunked)


def withdraw_headers(start_response: Any) -> list[tuple[str, str]] | None:
    """Return the response's headers, and let it be started anew. None if it is too late."""
    response = _known_response(start_response)
    if response is None or response.headers_sent:
        return None
    headers: list[tuple[str, str]] = response.headers
    response.headers, response.status, response.response_length = [], None, None
    return headers


def limit_stalls(environ: Mapping[str, Any], seconds: float) -> None:
    """Make a write fail after this long. gunicorn undoes it before the next request."""
    if _is_http_1(environ) and "gunicorn.socket" in environ:
        environ["gunicorn.socket"].settimeout(seconds)


class SocketSwap:
    """Holds the descriptors that taking a request's socket needs, so that `take` cannot fail."""

    def __init__(self, environ: Mapping[str, Any], lowest: int) -> None:
        self._theirs = environ["gunicorn.socket"].fileno()
        self._dead_end, peer = socket.socketpair()
        peer.close()
        try:
            self._ours = socket.socket(
                fileno=fcntl.fcntl(self._theirs, fcntl.F_DUPFD_CLOEXEC, lowest)
            )
        except BaseException:
            self._dead_end.close()
            raise

    def take(self) -> int:
        """Return a descriptor of our own, and leave gunicorn one end of a closed socket pair.

        Its last write there gets EPIPE, which it takes for a client that left. It then writes its
        access line and frees its thread.
        """
        os.dup2(self._dead_end.fileno(), self._theirs, inheritable=False)
        return self._ours.detach()

    def close(self) -> None:
        self._dead_end.close()
        self._ours.close()


def _is_http_1(environ: Mapping[str, Any]) -> bool:
    return str(environ.get("SERVER_PROTOCOL")).startswith("HTTP/1.")


def _known_response(start_response: Any) -> Any:
    response = getattr(start_response, "__self__", None)
    return response if all(hasattr(response, part) for part in _RESPONSE_PARTS) else None
