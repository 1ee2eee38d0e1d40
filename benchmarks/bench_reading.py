"""CPU per delta for each way to read a turn, at two lengths to show that it is linear.

The server runs in another process on loopback, so only the reader's CPU is counted.
"""

import json
import multiprocessing
import os
import socket
import tempfile
from collections import deque
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial

import httpx
import msgspec
from httpx_sse import connect_sse
from ld_eventsource import SSEClient

from benchmarks.measure import cpu_costs, report, tokens
from essessey_sync import InMemorySink, Publisher, Stream, pipe, reassemble, stream_events
from essessey_sync.cli.command import run
from essessey_sync.sse import connect, frame

LENGTHS = 10_000, 100_000
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def turn(length):
    sink = InMemorySink()
    with Publisher(sink) as pub:
        for word in tokens(length):
            pub.text(word)
    return sink.events


def stream_iterated(events):
    [done] = deque(Stream.from_source(events), 1)
    return done.message.text


def stream_last_partial(events):
    stream = Stream()
    pipe(events, stream)
    return deque(stream, 3)[0].partial.text


def flat(events):
    return "".join(event.text for event in stream_events(events))


VIEWS = {
    "reassemble": lambda events: reassemble(events).text,
    "stream_events": flat,
    "Stream.result()": lambda events: Stream.from_source(events).result().text,
    "Stream, iterated": stream_iterated,
    "Stream, iterated, and the last .partial": stream_last_partial,
}


@contextmanager
def server(events):
    """Yield the URL of a server that sends each event as one HTTP chunk."""
    chunks = (b"%x\r\n%b\r\n" % (len(data), data) for data in (*map(frame, events), b""))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.Process(
            target=serve, args=(listener, HEAD + b"".join(chunks)), daemon=True
        )
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            process.terminate()
            process.join()


def serve(listener, answer):
    while True:
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(answer)


def peers_text(events, decode):
    parts = []
    for event in events:
        payload = decode(event.data)
        if payload["type"] == "content_block_delta":
            parts.append(payload["delta"]["text"])
        elif payload["type"] == "message_stop":
            break
    return "".join(parts)


def fetch_launchdarkly(url, decode=json.loads):
    with SSEClient(url) as client:
        return peers_text(client.events, decode)


def fetch_httpx_sse(client, url):
    with connect_sse(client, "GET", url) as source:
        return peers_text(source.iter_sse(), msgspec.json.decode)


def tail(*arguments):
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        assert run(["tail", *arguments]) == 0


def compare(title, readers, source, length):
    text = "".join(tokens(length))
    assert all(read(source) == text for read in readers.values())
    work = {name: partial(read, source) for name, read in readers.items()}
    report(f"{title}, {length:,} deltas, per delta", cpu_costs(work, length, rounds=5))


def main():
    for length in LENGTHS:
        compare("Events to text", VIEWS, turn(length), length)

    length = LENGTHS[0]
    events = turn(length)
    with server(events) as url, httpx.Client(trust_env=False) as client:
        clients = {
            "sse.connect with reassemble": lambda url: reassemble(connect(url)).text,
            "launchdarkly-eventsource with json.loads": fetch_launchdarkly,
            "launchdarkly-eventsource with msgspec": partial(
                fetch_launchdarkly, decode=msgspec.json.decode
            ),
            "httpx-sse with msgspec": partial(fetch_httpx_sse, client),
        }
        compare("URL to text", clients, url, length)

    with tempfile.NamedTemporaryFile() as file:
        file.write(b"".join(map(frame, events)))
        file.flush()
        work = {"--json": partial(tail, "--json", file.name), "live": partial(tail, file.name)}
        report("essessey tail FILE, per delta", cpu_costs(work, length, rounds=3))
