"""A model host on loopback: `python -m benchmarks.real_job.host CERTIFICATE PORT`.

It sends chunks of OpenAI's size, each in a TLS record of its own. A token is the time at which it
was due, so a host that falls behind counts against the server and never for it.
"""

import heapq
import itertools
import json
import random
import selectors
import socket
import ssl
import sys
import time

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_TICK_SECONDS = 0.0002


def _chunk(data):
    frame = b"data: %b\n\n" % data
    return b"%x\r\n%b\r\n" % (len(frame), frame)


def _completion(delta, finish=None):
    payload = {
        "id": "chatcmpl-Bq3ZxV7kP0mN8sT2uW5yA1cD4eF6g",
        "object": "chat.completion.chunk",
        "created": 1_800_000_000,
        "model": "model-mini-2027-01-01",
        "service_tier": "default",
        "system_fingerprint": "fp_0123456789",
        "choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}],
        "obfuscation": "k3Jd9",
    }
    return _chunk(json.dumps(payload, separators=(",", ":")).encode())


_FIRST = _HEAD + _completion({"role": "assistant", "content": "", "refusal": None})
_TOKEN = _completion({"content": "#" * 16}).replace(b"#" * 16, b"%015d ")
_LAST = _completion({}, "stop") + _chunk(b"[DONE]") + b"0\r\n\r\n"


class Host:
    def __init__(self, certificate, port):
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(certificate)
        self._listener = socket.create_server(("127.0.0.1", port), backlog=4096)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._due = []  # A heap, by the time of each answer's next token.
        self._held = []
        self._numbers = itertools.count()
        self._chance = random.Random(0)

    def serve(self):
        due = self._due
        while True:
            for key, _ in self._selector.select(0 if due else None):
                self._accept() if key.data is None else self._read(key.fileobj, key.data)
            now = time.monotonic_ns()
            while due and due[0][0] <= now:
                at, number, client, left, interval = due[0]
                try:
                    client.send(_TOKEN % at if left else _LAST)
                except OSError:
                    left = 0
                if left:
                    heapq.heapreplace(due, (at + interval, number, client, left - 1, interval))
                else:
                    heapq.heappop(due)
            time.sleep(_TICK_SECONDS)

    def _accept(self):
        client = self._listener.accept()[0]
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.setblocking(False)
        try:
            client = self._tls.wrap_socket(client, server_side=True, do_handshake_on_connect=False)
        except OSError:
            return
        self._selector.register(client, selectors.EVENT_READ, bytearray())

    def _read(self, client, received):
        try:
            data = client.recv(65536)
        except ssl.SSLWantReadError:
            return
        except OSError:
            data = b""
        if not data:
            self._selector.unregister(client)
            client.close()
            if client in self._held:
                self._held.remove(client)
            return
        received += data
        if received.endswith(b"}"):
            request = json.loads(received.partition(b"\r\n\r\n")[2])
            received.clear()
            count, rate, together = map(int, request["messages"][0]["content"].split())
            self._start(client, count, 10**9 // rate, together)

    def _start(self, client, count, interval, together):
        client.send(_FIRST)
        client.send(_TOKEN % time.monotonic_ns())
        self._held.append(client)
        if len(self._held) >= together:
            for each in self._held:
                first = time.monotonic_ns() + self._chance.randrange(interval)
                heapq.heappush(self._due, (first, next(self._numbers), each, count, interval))
            self._held.clear()


if __name__ == "__main__":
    Host(sys.argv[1], int(sys.argv[2])).serve()
