import gc
import threading
import tracemalloc

from flask import Flask, request

from essessey_sync.flask import FlaskHub, sse_response
from tests.apps import scripts
from tests.apps.flask_routes import add_follow_stop_and_stats


def create_app():
    app = Flask(__name__)
    hub = app.hub = FlaskHub(app, **scripts.hub_options())
    add_follow_stop_and_stats(app, hub)

    @app.get("/ask/<id>")
    @app.post("/turn/<id>")
    def ask(id):
        produce = scripts.producer(request.args)
        return sse_response(hub.start(produce, stream_id=id, owner=1, on_finish=scripts.save))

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
