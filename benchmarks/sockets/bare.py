"""The least that any server can spend on a shared turn: one `send` for each token and reader."""

import socket
import sys

from benchmarks.server import model
from essessey_sync.ws.frames import TEXT, frame


def envelope(token, number):
    id, data = f"{'t' * 22}.{number}", model.payload(token).decode()  # The id is as long as ours.
    return f'{{"id":"{id}","event":"content_block_delta","data":{data}}}'


def share(readers, count):
    for number, token in enumerate(model.paced(count)):
        data = frame(TEXT, envelope(token, number).encode())
        for reader in readers:
            reader.send(data)
    while readers:
        readers.pop().close()


def main(port):
    readers = []
    with socket.create_server(("127.0.0.1", port)) as listener:
        while True:
            client, _ = listener.accept()
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            line = client.recv(4096).partition(b" HTTP/")[0]
            if line.startswith(b"GET /ws/"):
                client.send(b"HTTP/1.1 101 Switching Protocols\r\n\r\n")
                readers.append(client)
                continue
            with client:
                client.send(b"HTTP/1.1 204 No Content\r\n\r\n" if line else b"")
            if line.startswith(b"GET /go"):
                share(readers, int(line.partition(b"count=")[2]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
