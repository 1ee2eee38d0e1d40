"""`hub.create` in a view, and `hub.run` in a real Celery worker."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.cluster import Reader, text_of
from tests.support.corpus import ROOT
from tests.support.servers import redis_server
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_a_task_produces_once_can_be_stopped_and_is_missed_when_it_dies(serve, stack, tmp_path):
    broker = stack.enter_context(redis_server(tmp_path))
    cluster = serve(lease=3, env={"BROKER": broker.url})

    def send(id):
        return Reader(cluster.request("POST", f"/job/{id}"))

    completed, withdrawn = send("completed"), send("withdrawn")  # Before there is a worker.
    assert cluster.status("DELETE", "/turn/withdrawn") == 204
    command = [sys.executable, "-m", "celery", "-A", "tests.apps.celery_app", "worker", "-c", "2"]
    command += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    celery = subprocess.Popen(
        command, cwd=ROOT, env=os.environ | cluster.env, start_new_session=True
    )
    stack.callback(celery.wait)
    stack.callback(os.killpg, celery.pid, signal.SIGKILL)

    completed.read_steps(1)
    cluster.open_gate(1, "completed")
    assert (completed.read_all().status, completed.message.text) == ("completed", text_of(2))
    assert (withdrawn.read_all().status, withdrawn.message.text) == ("cancelled", "")

    stopped = send("stopped").read_steps(1)
    assert cluster.status("DELETE", "/turn/stopped") == 204
    assert (stopped.read_all().status, stopped.message.text) == ("cancelled", text_of(1))
    wait_until(lambda: len(cluster.records("tasks")) == 6)  # Each was sent twice, and none raised.

    killed = send("killed").read_steps(1)
    started = cluster.records("started")
    [child] = [
        child for child in psutil.Process(celery.pid).children() if child.pid == started[-1][1]
    ]
    child.kill()
    assert (killed.read_all().error.type, killed.message.text) == ("producer_lost", text_of(1))
    assert [id for id, _ in cluster.records("started")] == ["completed", "stopped", "killed"]
    assert cluster.records("finished") == [["completed", "completed"], ["stopped", "cancelled"]]
    assert wait_until(lambda: cluster.records("lost")) == [["killed"]]
