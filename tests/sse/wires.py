"""Loopback servers that misbehave on purpose: a script of raw answers, and a cutting proxy."""

import http.client
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from essessey_sync.sse import frame

SSE = "Content-Type: text/event-stream"


@contextmanager
def serving(handle):
    """Yield the URL of a server that calls `handle(handler)` for each connection."""
    handler = type("Handler", (socketserver.StreamRequestHandler,), {"handle": handle})
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def read_request(file):
    method, path, _ = file.readline().decode().split()
    headers = http.client.parse_headers(file)
    body = file.read(int(headers.get("Content-Length", 0)))
    return SimpleNamespace(method=method, path=path, headers=headers, body=body)


def answer(status, *headers, body=b""):
    return (
        "\r\n".join([f"HTTP/1.1 {status}", "Connection: close", *headers, "\r\n"]).encode() + body
    )


def streamed(events, *headers, before=b""):
    return answer("200 OK", *headers, SSE, body=before + b"".join(map(frame, events)))


class Hanging(bytes):
    """An answer after which the server stays silent until the client hangs up."""


@contextmanager
def scripted(*answers):
    """Give each request the next answer, and the last one ever after. Has `url` and `requests`."""
    site = SimpleNamespace(requests=[], hung_up=threading.Event())

    def handle(handler):
        site.requests.append(read_request(handler.rfile))
        reply = answers[min(len(site.requests), len(answers)) - 1]
        reply = reply(site.requests[-1]) if callable(reply) else reply
        with suppress(OSError):
            handler.wfile.write(reply)
            if isinstance(reply, Hanging):
                handler.rfile.read()
        if isinstance(reply, Hanging):
            site.hung_up.set()

    with serving(handle) as site.url:
        yield site


@contextmanager
def cutting_proxy(port, next_cut):
    """Forward to `port`, and drop each answer after `next_cut(request)` bytes."""
    site = SimpleNamespace(requests=[])

    def handle(handler):
        request = read_request(handler.rfile)
        site.requests.append(request)
        left = next_cut(request)
        lines = [f"{request.method} {request.path} HTTP/1.1", "Connection: close"]
        lines += [f"{name}: {value}" for name, value in request.headers.items()]
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 30) as upstream:
            upstream.sendall("\r\n".join([*lines, "\r\n"]).encode() + request.body)
            while left and (data := upstream.recv(left)):
                handler.wfile.write(data)
                left -= len(data)

    with serving(handle) as site.url:
        yield site
