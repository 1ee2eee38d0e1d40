"""An app whose turns go step by step, and whose client can choose the worker.

POST /turn/<id>    starts a turn: `steps` runs of numbers, each after the first behind a gate
POST /job/<id>     has a Celery worker produce it, from a task that is sent twice
GET /turn/<id>     follows it
DELETE /turn/<id>  stops it

`X-Worker` names the worker in a response. A request with `X-Only` or `X-Avoid` gets 421 from the
wrong one.
"""

import os

from flask import Flask, request

from essessey_sync.flask import FlaskHub, sse_response
from tests.apps import scripts
from tests.apps.flask_routes import add_follow_stop_and_stats
from tests.apps.steps import stepwise

app = Flask(__name__)
hub = FlaskHub(app, **scripts.hub_options())
add_follow_stop_and_stats(app, hub)


@app.before_request
def choose_worker():
    me = str(os.getpid())
    if request.headers.get("X-Only", me) != me or request.headers.get("X-Avoid") == me:
        return "", 421
    return None


@app.after_request
def name_worker(response):
    response.headers["X-Worker"] = str(os.getpid())
    return response


@app.post("/turn/<id>")
def ask(id):
    produce = stepwise(request.args.get("steps", 2, int), request.args.get("delay", 0, float))
    return sse_response(hub.start(produce, stream_id=id, owner=1, on_finish=scripts.save))


@app.post("/job/<id>")
def send_job(id):
    from tests.apps.celery_app import answer

    turn = hub.create(stream_id=id, owner=1)
    for _ in range(2):
        answer.delay(turn.id)
    return sse_response(turn)


if os.environ.get("START_AT_IMPORT"):
    hub.start(stepwise(1), stream_id="ended", owner=1, on_finish=scripts.save).result(30)
    hub.start(stepwise(2), stream_id="live", owner=1, on_finish=scripts.save)
