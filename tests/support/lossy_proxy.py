"""A TCP proxy on loopback that loses what it is told to."""

import select
import socket
import threading
from contextlib import suppress

from tests.support.waiting import in_thread


class LossyProxy:
    """Stands before a server that answers each request before the next one comes."""

    def __init__(self, server):
        self.point_at(server)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self.is_silent = False  # Everything is swallowed, as by a dead route.
        self.connections = 0
        self.requests = []
        self.replies = []
        self.losses = []  # Those that are still to come.
        self._lock = threading.Lock()
        self._closed = False

    def point_at(self, server):
        """Send new connections to another server, as a changed DNS record would."""
        self._upstream = "127.0.0.1", server.port

    def lose_reply(self, *, to=b"", holding=b"", hang_up=True):
        """Lose the next reply that matches, after the server has done the work."""
        self.losses.append((to, holding, hang_up))

    def __enter__(self):
        self._accepting = in_thread(self._accept)
        return self

    def __exit__(self, *_):
        self._closed = True
        self._accepting.result(30)
        self._listener.close()

    def _accept(self):
        while not self._closed:
            if select.select([self._listener], [], [], 0.05)[0]:
                self.connections += 1
                in_thread(self._relay, self._listener.accept()[0])

    def _relay(self, client):
        request = b""
        with client, suppress(OSError), socket.create_connection(self._upstream) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self._closed:
                for end in select.select([client, server], [], [], 0.05)[0]:
                    if not (data := end.recv(1 << 20)):
                        return
                    if self.is_silent:
                        continue
                    if end is client:
                        request += data
                        self.requests.append(data)
                        server.sendall(data)
                        continue
                    loss, request = self._take_loss(request, data), b""
                    if loss is None:
                        self.replies.append(data)
                        client.sendall(data)
                    elif loss[2]:
                        return

    def _take_loss(self, request, reply):
        with self._lock:
            for loss in self.losses:
                if loss[0] in request and loss[1] in reply and not reply.startswith(b"-"):
                    self.losses.remove(loss)
                    return loss
        return None
