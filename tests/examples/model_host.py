"""A model's host on loopback, whose every chunk a test writes."""

import json
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue

from tests.support.waiting import in_thread


class Call:
    """One request to the model. Its response stays open until `end()`."""

    def __init__(self, path, headers, body):
        self.path, self.headers, self.body = path, headers, body
        self.chunks = SimpleQueue()

    def send(self, chunk):
        self.chunks.put(chunk)

    def end(self, chunk=b""):
        self.chunks.put(chunk)
        self.chunks.put(None)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        call = Call(self.path, self.headers, body)
        self.server.calls.append(call)
        self.server.unseen.put(call)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        with suppress(ConnectionError):  # The turn was stopped.
            for chunk in iter(call.chunks.get, None):
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass


class Host(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls = []
        self.unseen = SimpleQueue()

    def next_call(self):
        return self.unseen.get(timeout=30)


@contextmanager
def model_host():
    with Host() as host:
        in_thread(host.serve_forever, 0.05)
        try:
            yield host
        finally:
            host.shutdown()
            for call in host.calls:
                call.end()
