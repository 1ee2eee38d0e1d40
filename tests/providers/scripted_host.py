"""A host on loopback whose every byte a test decides, over TCP or TLS."""

import socket
import ssl
from contextlib import suppress
from queue import SimpleQueue

from tests.support.waiting import in_thread


def head(*headers):
    lines = "HTTP/1.1 200 OK", "Content-Type: text/event-stream", "Transfer-Encoding: chunked"
    return "".join(f"{line}\r\n" for line in (*lines, *headers, "")).encode()


def chunked(*pieces):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)


class ScriptedHost:
    """Each request is answered with `first`, and its socket is then left to the test."""

    def __init__(self, certificate=None):
        self.first = head()
        self.connections = []
        self._asked = SimpleQueue()
        self._tls = certificate and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.verify = bool(certificate) and ssl.create_default_context(cafile=certificate)
        if certificate:
            self._tls.load_cert_chain(certificate)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http{'s' if certificate else ''}://127.0.0.1:{self._listener.getsockname()[1]}"
        in_thread(self._accept)

    def asked(self):
        """Return the socket of the next request that has been answered."""
        return self._asked.get(timeout=20)

    def expect_another_request(self, connection):
        in_thread(self._answer, connection)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for each in (self._listener, *self.connections):
            hang_up(each)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.settimeout(20)
                if self._tls:
                    connection = self._tls.wrap_socket(connection, server_side=True)
                self.connections.append(connection)
                self._answer(connection)

    def _answer(self, connection):
        request = b""
        while not request.endswith(b"}") and (data := connection.recv(65536)):
            request += data
        connection.sendall(self.first)
        self._asked.put(connection)


def hang_up(connection):
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
