"""An app whose `on_end` is slow or raises, as each turn's metadata says."""

import json
import os
import time

from flask import Flask, request

from essessey_sync.flask import FlaskHub, sse_response
from tests.apps import scripts
from tests.apps.flask_routes import add_follow_stop_and_stats


def save(turn):
    scripts.record("given", turn.id, turn.snapshot().to_dict())
    time.sleep(turn.metadata["save_seconds"])
    if (
        turn.metadata["save_raises"]
        and not (raised := scripts.scratch(f"raised-{turn.id}")).exists()
    ):
        raised.touch()
        raise ConnectionError
    scripts.record("saved", turn.id)


app = Flask(__name__)
hub = FlaskHub(app, on_end=save, **json.loads(os.environ["HUB"]))
add_follow_stop_and_stats(app, hub)


@app.post("/turn/<id>")
def ask(id):
    plan = json.loads(request.headers["X-Plan"])

    def produce(pub):
        for number in range(plan["tokens"]):
            pub.text(f"{number} ")
            time.sleep(0.02)

    def on_finish(message):
        time.sleep(plan["finish_seconds"])
        if plan["finish_raises"]:
            raise ConnectionError

    with hub.create(stream_id=id, owner=1, metadata=plan) as turn:
        turn.start(produce, on_finish=on_finish)
    return sse_response(turn, resume_url=request.path)
