"""The site on this library, with each kind of stream: `/<kind>/<what>`."""

import time

from flask import Flask, request

from benchmarks.server import model
from benchmarks.server.ours import route
from essessey_sync import spawn
from essessey_sync.flask import FlaskHub, sse_response, websocket_response

app = Flask(__name__)
hub = FlaskHub(app)


def chosen(name):
    return route(hub, name, int(request.args.get("count", 0)))


@app.get("/<name>")
@app.get("/sse/<name>")
def event_stream(name):
    return sse_response(chosen(name))


@app.route("/ws/<name>", websocket=True)
def websocket(name):
    return websocket_response(chosen(name))


@app.get("/wrapped/<name>")
def wrapped(name):
    response = event_stream(name)
    response.response = (chunk for chunk in response.response)
    return response


@app.get("/spawn/<name>")
def spawned(name):
    count = int(request.args.get("count", 0))

    def produce(pub):
        if name == "waiting":
            time.sleep(120)
        for token in model.paced(count):
            pub.text(token)

    return sse_response(spawn(produce))
