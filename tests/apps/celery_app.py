"""The Celery side of `fault_app`. The environment also gives BROKER."""

import os

from celery import Celery

from tests.apps import scripts
from tests.apps.fault_app import hub
from tests.apps.steps import stepwise

app = Celery(broker=os.environ["BROKER"])
app.conf.worker_prefetch_multiplier = 1


@app.task(ignore_result=True)
def answer(turn_id):
    hub.run(turn_id, stepwise(2), on_finish=scripts.save)
    scripts.record("tasks", turn_id)
