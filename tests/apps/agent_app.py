"""A support agent whose answers can pause, and outlive their worker.

POST /turn/<id>     asks. With `approve`, the refund in the second round waits for that.
POST /proceed/<id>  answers, with the JSON of the `X-Answers` header
POST /job/<id>      has a Celery worker produce it. With `fail`, the first try does that.
"""

import json
import os
import signal

from celery import Celery
from flask import Flask, request

from essessey_sync import UpstreamError
from essessey_sync.flask import FlaskHub, sse_response
from tests.apps import scripts
from tests.apps.flask_routes import add_follow_stop_and_stats
from tests.support.agent import Agent, sleeping


def agent(pub, turn):
    plan, sleep = turn.metadata, sleeping(turn.metadata["word"], turn.metadata["tool"])

    def pause(kind, round):
        sleep(kind, round)
        if (kind, round) == ("word", 1) and turn.part <= plan["failures"]:
            if plan["fail"] == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ConnectionError

    def ran(id, amount):
        scripts.record("ran", turn.stream_id, id, amount)

    scripts.record("started", turn.stream_id, turn.part, os.getpid())
    needs_approval = ["refund"] * plan["approve"]
    producer = Agent(
        ["look"], ["look", "refund"], pause=pause, ran=ran, needs_approval=needs_approval
    )
    producer(pub)
    scripts.record("told", turn.stream_id, producer.requests[-1][-1])


def save(turn):
    scripts.record("saved", turn.stream_id, turn.part, turn.snapshot().to_dict())


app = Flask(__name__)
celery = Celery(broker=os.environ.get("BROKER", "memory://"))
celery.conf.worker_prefetch_multiplier = 1
hub = FlaskHub(app, producer=agent, on_end=save, **json.loads(os.environ["HUB"]))
add_follow_stop_and_stats(app, hub)


def metadata():
    defaults = {"word": 0.0, "tool": 0.0, "approve": 0, "fail": "", "failures": 0}
    return {name: request.args.get(name, value, type(value)) for name, value in defaults.items()}


@app.post("/turn/<id>")
def ask(id):
    return sse_response(
        hub.start(stream_id=id, owner=1, metadata=metadata()), resume_url=request.path
    )


@app.post("/proceed/<id>")
def proceed(id):
    turn = hub.get(id, owner=request.args.get("owner", 1))
    return sse_response(turn.proceed(**json.loads(request.headers["X-Answers"])))


@celery.task(
    autoretry_for=[UpstreamError], default_retry_delay=0, acks_late=True, reject_on_worker_lost=True
)
def answer(turn_id):
    turn = hub.runtime().store.lookup(turn_id)

    def produce(pub):  # Not the hub's own, so that only the task can continue it.
        agent(pub, hub.get(turn.stream_id, owner=1))

    scripts.record("tasks", turn.stream_id, hub.run(turn_id, produce, retry=True))


@app.post("/job/<id>")
def send_job(id):
    hub.create(stream_id=id, owner=1, metadata=metadata(), enqueue=lambda t: answer.delay(t.id))
    return "", 202
