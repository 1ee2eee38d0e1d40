"""What kind of server we run on, and which set-ups of one cannot work."""

import functools
import logging
import os
import re
import socket
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

logger = logging.getLogger(__name__)

_SERVERS = "granian", "gunicorn", "hypercorn", "uvicorn"
_workers_option = re.compile(r"--workers[= ](\d+)").search


def has_sibling_workers(environ: Mapping[str, Any]) -> bool:
    # Django's test client and its ASGI handler always claim several processes, and name no server.
    is_real_server = "SERVER_SOFTWARE" in environ or "uwsgi.version" in environ
    return (is_real_server and bool(environ.get("wsgi.multiprocess"))) or _configured_workers() > 1


def request_socket(environ: Mapping[str, Any]) -> socket.socket | None:
    sock: socket.socket | None = environ.get("gunicorn.socket") or environ.get("werkzeug.socket")
    if sock is None and str(environ.get("SERVER_SOFTWARE")).startswith("WSGIServer"):
        with suppress(AttributeError):  # Django's runserver has it only behind the body's reader.
            sock = environ["wsgi.input"]._read.__self__.raw._sock
    return sock


def check_server(environ: Mapping[str, Any]) -> None:
    """Warn, once, of a server on which one stream would block a whole process."""
    if environ.get("wsgi.multithread"):
        return
    if "gunicorn.socket" in environ:
        _warn_once(
            "On gunicorn's sync worker one stream blocks the whole worker, and is killed at "
            "--timeout. Run: gunicorn -k essessey_sync.gunicorn.Worker --threads 8"
        )
    elif "uwsgi.version" in environ and "uwsgi.core" not in environ:  # It has one with --gevent.
        _warn_once(
            "This uWSGI worker has one thread, so one stream blocks it. Give it --threads: one for "
            "each open stream, and some for the site."
        )


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


@functools.cache
def _configured_workers() -> int:
    """granian and ASGI servers tell a request nothing, but their own calls hold their settings."""
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [frame for frame, _ in traceback.walk_stack(main)] if main else []
    return max(map(_workers_in, frames), default=1)


def _workers_in(frame: FrameType) -> int:
    server = frame.f_globals.get("__name__", "").partition(".")[0]
    if server not in _SERVERS:
        return 1
    names = frame.f_locals
    if server == "granian" and "worker_id" in names:  # It has only that and the command line.
        option = _workers_option(" ".join(sys.argv))
        count = option[1] if option else os.environ.get("GRANIAN_WORKERS", "1")
        return max(int(count) if count.isdecimal() else 1, names["worker_id"])
    config = names.get("config") or getattr(names.get("self"), "cfg", None)
    workers = getattr(config, "workers", 1)
    return workers if isinstance(workers, int) and not getattr(config, "should_reload", 0) else 1
