"""Every use of gunicorn's internals. They are the same from version 23 to 27."""

import fcntl
import os
import socket
from collections.abc import Mapping
from typing import Any

from essessey_sync.core.extras import needs_extra

with needs_extra("gunicorn"):
    from gunicorn.workers.gthread import ThreadWorker

_RESPONSE_PARTS = "force_close", "send_headers", "chunked", "headers_sent", "response_length"


class Base(ThreadWorker):  # type: ignore[misc]
    """The threaded worker, with the few hooks that ours needs."""

    def wrap_app(self, app: Any) -> Any:
        raise NotImplementedError

    def load_wsgi(self) -> None:
        super().load_wsgi()
        self.wsgi: Any = self.wrap_app(self.wsgi)

    def limit_connections(self, limit: int) -> None:
        if getattr(self, "worker_connections", 0) > limit:
            self.worker_connections = limit
            self.max_keepalived = limit - self.cfg.threads


def obstacle(environ: Mapping[str, Any], start_response: Any) -> str | None:
    """Return why this request's socket cannot be taken over, if there is a reason."""
    if not str(environ.get("SERVER_PROTOCOL")).startswith("HTTP/1."):
        return "the connection is HTTP/2"
    response = getattr(start_response, "__self__", None)
    if "gunicorn.socket" not in environ or not all(hasattr(response, p) for p in _RESPONSE_PARTS):
        return "this gunicorn's internals are not the ones we know"
    if type(environ["gunicorn.socket"]) is not socket.socket:
        return "gunicorn terminates TLS, or wraps its sockets"
    assert response is not None
    if type(response).__name__ != "Response":
        return "the connection was upgraded"
    if getattr(response, "status_code", None) != 200 or response.response_length is not None:
        return "a middleware changed the status or set a Content-Length"
    if response.headers_sent:
        return "a middleware has already written to the response"
    return None


def take_socket(environ: Mapping[str, Any], start_response: Any, lowest: int) -> tuple[int, bool]:
    """Send the headers. Return a descriptor of our own, and whether the body is chunked.

    gunicorn is left with one end of a closed socket pair. Its last write there gets EPIPE, which
    it takes for a client that left; it then writes its access line and frees its thread.
    """
    response, theirs = start_response.__self__, environ["gunicorn.socket"].fileno()
    dead_end, peer = socket.socketpair()
    with dead_end:
        peer.close()
        ours = fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, lowest)
        try:
            response.force_close()
            response.send_headers()
            os.dup2(dead_end.fileno(), theirs, inheritable=False)
        except BaseException:
            os.close(ours)
            raise
    return ours, bool(response.chunked)
