import sys
import urllib.request
from uuid import uuid4

import pytest
from websockets import ConnectionClosed
from websockets.sync.client import connect

from tests.support.servers import Server, free_port

APP = "tests.ws.app:app"


def flask_dev_server(env=None):
    port = free_port()
    command = [sys.executable, "-m", "flask", "--app", APP, "run", "--port", port]
    return Server([*command, "--debug", "--no-reload"], port, env=env)


def http(server, path, method="GET"):
    request = urllib.request.Request(server.url + path, method=method)
    with urllib.request.urlopen(request, timeout=30) as response:
        return response.read().decode()


def start(server, producer, name=None):
    """Start a turn, and return the path of its stream."""
    path = f"/{name or uuid4().hex}"
    http(server, f"{path}/start/{producer}", "POST")
    return path


def ws_url(server, path):
    return f"ws://127.0.0.1:{server.port}{path}"


def dial(server, path, **options):
    return connect(ws_url(server, path), proxy=None, open_timeout=30, **options)


def close_of(conn):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            conn.recv(30)
    return closed.value.rcvd.code, closed.value.rcvd.reason
