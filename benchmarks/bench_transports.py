"""NATS and WebSocket: this process's CPU time per event, over all of its threads."""

import asyncio
import json
import queue
import socket
import threading
import time
from contextlib import contextmanager

import nats

from benchmarks.measure import cpu_costs, report, tokens
from essessey_sync import Event, pipe
from essessey_sync.nats import NatsSink, NatsSource, connect
from essessey_sync.ws import WebSocketSink, WebSocketSource
from essessey_sync.ws.envelope import wrap
from tests.support.servers import nats_server
from tests.support.turns import published

ROUNDS = 5
PACE_SECONDS = 0.0005


def turn(deltas):
    return published(lambda pub: [pub.text(token) for token in tokens(deltas)])


def paced(events):
    for event in events:
        time.sleep(PACE_SECONDS)
        yield event


@contextmanager
def nats_py(url):
    """What one would write by hand: nats-py on a loop thread, and a thread-safe call into it."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def submit(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop)

    try:
        client = submit(nats.connect(url)).result()
        yield client, submit
        submit(client.close()).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def nats_sink(conn, client, submit, work, make_events, count):
    def by_hand(wait):
        for event in make_events():
            headers = {"Id": event.id}
            future = submit(client.publish(f"out.{event.event}", event.data, headers=headers))
            if wait:
                future.result()
        submit(client.flush()).result()

    def ours():
        pipe(make_events(), NatsSink(conn, "out"))
        conn.flush()

    contenders = {
        "NatsSink": ours,
        "run_coroutine_threadsafe, result() each": lambda: by_hand(True),
        "run_coroutine_threadsafe, errors ignored": lambda: by_hand(False),
    }
    report(work, cpu_costs(contenders, count, ROUNDS))


def nats_source(server, conn, client, submit, events):
    """The messages are sent as ready-made bytes, so that only reading is timed."""

    class Wire:
        def __init__(self):
            self.data = bytearray(b'CONNECT {"headers":true,"verbose":false}\r\n')

        def publish(self, subject, data, headers):
            lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            head = f"NATS/1.0\r\n{lines}\r\n".encode()
            sizes = len(head), len(head) + len(data)
            self.data += b"HPUB %s %d %d\r\n%s%s\r\n" % (subject.encode(), *sizes, head, data)

    pipe(events, NatsSink(wire := Wire(), "in"))

    def receive(read):
        with socket.create_connection(("127.0.0.1", server.port)) as sender:
            sender.sendall(wire.data)
            assert read() == events

    def ours():
        with NatsSource(conn, "in") as source:
            receive(lambda: list(source))

    def by_hand():
        inbox = queue.Queue()

        async def on_message(message):
            name = message.subject.rpartition(".")[2]
            inbox.put(Event(name, message.data, message.headers["Essessey-Id"]))

        subscription = submit(client.subscribe("in.*", cb=on_message)).result()
        for _ in range(2):
            submit(client.flush()).result()
        receive(lambda: [inbox.get(timeout=30) for _ in events])
        submit(subscription.unsubscribe()).result()

    contenders = {"NatsSource": ours, "nats-py into a queue.Queue, no loss check": by_hand}
    report("NATS: receive an event", cpu_costs(contenders, len(events), ROUNDS))


def websocket(events):
    """No socket is involved: its cost is the WebSocket library's, and the same for both."""
    frames = [wrap(event) for event in events]

    class Discard:
        def send(self, text):
            pass

    def encode_by_hand():
        conn = Discard()
        for event in events:
            envelope = {"id": event.id, "event": event.event, "data": json.loads(event.data)}
            conn.send(json.dumps(envelope))

    def decode_by_hand():
        for frame in frames:
            envelope = json.loads(frame)
            Event(envelope["event"], json.dumps(envelope["data"]).encode(), envelope["id"])

    sinks = {
        "WebSocketSink": lambda: pipe(events, WebSocketSink(Discard())),
        "json.loads and json.dumps": encode_by_hand,
    }
    sources = {
        "WebSocketSource": lambda: list(WebSocketSource(iter(frames).__next__)),
        "json.loads and json.dumps": decode_by_hand,
    }
    report("WebSocket: an event to a frame's text", cpu_costs(sinks, len(events), ROUNDS))
    report("WebSocket: a frame's text to an event", cpu_costs(sources, len(events), ROUNDS))


def main():
    burst, slow = turn(10_000), turn(500)
    with nats_server() as server, connect(server.url) as conn, nats_py(server.url) as peer:
        nats_sink(conn, *peer, "NATS: publish an event, in a burst", lambda: burst, len(burst))
        work = "NATS: publish an event, with a sleep before each (its cost included)"
        nats_sink(conn, *peer, work, lambda: paced(slow), len(slow))
        nats_source(server, conn, *peer, burst)
    websocket(burst)
