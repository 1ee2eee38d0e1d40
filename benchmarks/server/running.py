"""Starting a server on a core of its own."""

import os
import resource
import socket
import sys
from contextlib import contextmanager

import psutil

from tests.support.servers import Server, free_port

_CORES = sorted(os.sched_getaffinity(0))


@contextmanager
def two_cores():
    """Keep this process, and what it starts, off the server's core. Allow many sockets."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))
    with _pinned(_CORES[1:] or _CORES):
        yield


@contextmanager
def on_its_own_core(server):
    """Yield its port, and the process that serves."""
    with _pinned(_CORES[:1]), server, two_cores():
        with socket.create_connection(("127.0.0.1", server.port), 60) as probe:
            probe.sendall(b"GET /ping HTTP/1.0\r\n\r\n")  # gunicorn listens before it has a worker.
            probe.recv(4096)
        [process] = server.workers or [psutil.Process(server.process.pid)]
        yield server.port, process


def module_server(*words, env=None):
    """The port is the module's last argument."""
    port = free_port()
    return Server([sys.executable, "-m", *words, port], port, env=env)


def uvicorn(app, env=None):
    return module_server("uvicorn", app, "--no-access-log", "--port", env=env)


@contextmanager
def _pinned(cores):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
