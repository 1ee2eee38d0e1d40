"""The app that the WebSocket tests run under real servers. Only the model is fake."""

import os
import threading
from collections import defaultdict

from flask import Flask, current_app, request
from flask_sock import Sock

from essessey_sync import Event, Publisher, SlowConsumer, reassemble, spawn
from essessey_sync.flask import FlaskHub, sse_response, websocket_response
from essessey_sync.nats import NatsSink, NatsSource, connect
from essessey_sync.ws import WebSocketSink, WebSocketSource
from tests.support.turns import published, rich_turn

app = Flask(__name__)
hub = FlaskHub(app, heartbeat=float(os.environ.get("HEARTBEAT", 15)))
sock = Sock(app)
nats = connect(os.environ["NATS_URL"], timeout=20) if "NATS_URL" in os.environ else None
gates = defaultdict(threading.Event)


def gated(pub):
    pub.text("before ")
    gates[pub.stream_id].wait(60)
    pub.text("after")


def long(pub):
    for n in range(2000):
        pub.text(f"{n:4000}")


def awkward(pub):
    """Whatever one of the envelopes has a meaning for."""
    for name in "a.b", "*", ">", " two words ", "100%25", 'q"\\', "data: x", "東京", "🌦" * 128:
        pub.event(name, {"name": name})
    pub.text('\r\n\r\ndata: {"id":"x"}\n\0\x85\u2028\ufeff')
    pub.text("é" * 300_000)


def failing(pub):
    pub.text("half")
    raise RuntimeError("the model fell over")


def cancelled(pub):
    pub.text("half")
    pub.cancel()


PRODUCERS = {f.__name__: f for f in (rich_turn, gated, long, awkward, failing, cancelled)}


@app.get("/")
def page():
    return "<!doctype html><title>test</title>"


@app.get("/stats")
def stats():
    return hub.stats()


@app.post("/<name>/start/<producer>")
def start(name, producer):
    sinks = [NatsSink(nats, ("turns", name))] if nats else []
    return hub.start(PRODUCERS[producer], stream_id=name, owner=1, sinks=sinks).id


@app.post("/<name>/create")
def create(name):
    return hub.create(stream_id=name, owner=1).id


@app.post("/<name>/go")
def go(name):
    gates[name].set()
    return ""


@app.get("/<name>/status")
def status(name):
    return hub.get(name, owner=1).snapshot().status


@app.get("/<name>/sse")
def follow_sse(name):
    return sse_response(hub.get(name, owner=1))


@app.route("/<name>/ws", websocket=True)
def follow(name):
    response = websocket_response(
        hub.find(name, owner=1),
        hide=request.args.getlist("hide") or None,
        origins=["https://listed.example"],
        timeout=request.args.get("timeout", 60, float),
    )
    response.set_cookie("seen", "1")
    return response


@app.route("/<name>/ask", websocket=True)
def ask(name):
    return websocket_response(hub.start(gated, stream_id=name, owner=1))


@app.route("/<name>/relay", websocket=True)
def relay(name):
    return websocket_response(NatsSource(nats, ("turns", name)))


@app.route("/spawn", websocket=True)
def spawned():
    return websocket_response(spawn(lambda pub: pub.text(current_app.name)))


@app.route("/broken", websocket=True)
def broken():
    def source():
        yield Event("ping", b"{}")
        raise SlowConsumer("private detail")

    return websocket_response(source())


@sock.route("/sock")
def both_ways(ws):
    """Reads a turn, and answers it from four threads at once."""
    question = reassemble(WebSocketSource(ws)).text
    sink = WebSocketSink(ws)
    with Publisher(sink) as pub:
        noise = published(lambda pub: pub.event("noise", "x" * 20_000))[2]
        threads = [
            threading.Thread(target=lambda: [sink.emit(noise) for _ in range(50)]) for _ in range(4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        pub.text(question.upper())
    ws.receive()  # Stay until the client closes.
