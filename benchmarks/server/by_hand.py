"""The site as people write it in plain Flask: a generator, and queues for a shared turn."""

import threading
from queue import Queue

from flask import Flask, Response, request

from benchmarks.server import model

app = Flask(__name__)
_readers = []


def _frames(tokens):
    yield ": open\n"
    for number, token in enumerate(tokens):
        yield model.frame(token, number)


def _produce(count, queues):
    def run():
        for frame in _frames(model.paced(count)):
            for queue in queues:
                queue.put(frame)
        for queue in queues:
            queue.put(None)

    threading.Thread(target=run).start()


@app.get("/<name>")
def view(name):
    count, queue = int(request.args.get("count", 0)), Queue()
    if name in ("fast", "paced"):
        return Response(_frames(getattr(model, name)(count)), mimetype="text/event-stream")
    if name == "join":
        queue.put(": open\n")
        _readers.append(queue)
    else:
        if name == "go":
            _produce(count, _readers.copy())
            _readers.clear()
        return "", 204
    return Response(iter(queue.get, None), mimetype="text/event-stream")
