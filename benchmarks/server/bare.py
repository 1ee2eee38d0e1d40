"""A floor for a thread per turn: each sleeps and writes, with no framework, JSON or store."""

import re
import socket
import sys
import threading

from benchmarks.server import model


def serve(client):
    with client:
        if count := re.search(rb"count=(\d+)", client.recv(4096)):
            client.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            for token in model.paced(int(count[1])):
                frame = b'event: content_block_delta\ndata: {"delta":{"text":"%b"}}\n\n'
                frame %= token.encode()
                client.sendall(b"%x\r\n%b\r\n" % (len(frame), frame))


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])), backlog=1000)
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0],)).start()
