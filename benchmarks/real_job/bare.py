"""The least that this job can cost in Python: `python -m benchmarks.real_job.bare PORT`.

It is no server. In rounds like ours it makes one TLS read and one `send` for each token, which it
cuts out of the bytes without parsing them.
"""

import json
import os
import select
import socket
import ssl
import sys
import time
from urllib.parse import parse_qsl, urlsplit

from benchmarks import real_job
from benchmarks.server import model
from essessey_sync.core.rounds import pause_after

_BEFORE_TOKEN, _TOKEN_BYTES = b'{"content":"', 16
_FRAME = model.frame("%b")


def open_turn(client, tls):
    """Answer a request, and return the model's socket if it asks for a turn."""
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    words = client.recv(4096).decode().split()
    if not (words and (query := dict(parse_qsl(urlsplit(words[1]).query)))):
        return None
    client.send(b"HTTP/1.1 200 OK\r\n\r\n")
    host = urlsplit(os.environ["MODEL_URL"])
    upstream = socket.create_connection((host.hostname, host.port))
    upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    upstream = tls.wrap_socket(upstream, server_hostname=host.hostname)
    upstream.send(b"POST / HTTP/1.1\r\n\r\n" + json.dumps(real_job.request(query)).encode())
    upstream.setblocking(False)
    return upstream


def serve(port):
    listener = socket.create_server(("127.0.0.1", port), backlog=4096)
    poller, tls, turns = select.epoll(), ssl.create_default_context(), {}
    poller.register(listener, select.EPOLLIN)
    while True:
        ready, began, frames = poller.poll(), time.monotonic(), []
        for descriptor, _ in ready:
            if descriptor not in turns:
                client = listener.accept()[0]
                if upstream := open_turn(client, tls):
                    turns[upstream.fileno()] = upstream._sslobj.read, client, upstream
                    poller.register(upstream, select.EPOLLIN)
                else:
                    client.close()
                continue
            read, client, upstream = turns[descriptor]
            try:
                data = read(16_384)
            except ssl.SSLWantReadError:
                continue
            if token := data.partition(_BEFORE_TOKEN)[2][:_TOKEN_BYTES]:
                frames.append((client, _FRAME % token))
            elif data.endswith(b"0\r\n\r\n"):
                del turns[descriptor]
                upstream.close()
                client.close()
        for client, frame in frames:
            client.send(b"%x\r\n%b\r\n" % (len(frame), frame))
        if (pause := began + pause_after(len(frames)) - time.monotonic()) > 0:
            time.sleep(pause)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
