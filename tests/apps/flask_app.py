import gc
import threading
import tracemalloc

from flask import Flask, request

from essessey_sync.flask import FlaskHub, sse_response
from tests.apps import scripts


def create_app(**options):
    app = Flask(__name__)
    hub = app.hub = FlaskHub(app, **scripts.hub_options() | options)

    @app.get("/ask/<id>")
    @app.post("/turn/<id>")
    def ask(id):
        produce = scripts.producer(request.args)
        return sse_response(hub.start(produce, stream_id=id, owner=1, on_finish=scripts.save))

    @app.get("/turn/<id>")
    def follow(id):
        return sse_response(hub.get(id, owner=1))

    @app.delete("/turn/<id>")
    def stop(id):
        hub.get(id, owner=1).cancel()
        return "", 204

    @app.get("/stats")
    def stats():
        return scripts.stats(hub)

    @app.post("/v1/messages")  # Where Anthropic's SDKs post.
    def messages():
        return sse_response(hub.start(scripts.producer({}), owner=1))

    @app.get("/footprint")
    def footprint():
        gc.collect()
        threads = sorted(thread.name for thread in threading.enumerate())
        return {"threads": threads, "bytes": tracemalloc.get_traced_memory()[0]}

    return app


app = create_app()
