"""Approvals and recoveries across real workers. AGENT_KILLS=100 makes a longer run."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from essessey_sync import ParsedStream, reassemble, sse
from tests.support.agent import text_of_rounds
from tests.support.cluster import Cluster
from tests.support.corpus import ROOT
from tests.support.servers import OUR_WORKER, gunicorn, redis_server
from tests.support.site import app_env, message, request
from tests.support.waiting import in_thread, wait_until

KILLS = int(os.environ.get("AGENT_KILLS", 2))
WHOLE = text_of_rounds(3)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120 + 15 * KILLS)]
on_one_store = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture
def serve(store, tmp_path, stack):
    def serve(*options, workers=3, env=None, **hub_options):
        env = app_env(tmp_path, store=store.url, **hub_options) | (env or {})
        server = gunicorn(
            "tests.apps.agent_app:app",
            "--preload",
            *options,
            worker=OUR_WORKER,
            workers=workers,
            env=env,
        )
        return Cluster(stack.enter_context(server), server, store, tmp_path, env)

    return serve


def proceed(cluster, id, owner=1, **answers):
    headers = {"X-Answers": json.dumps(answers)}
    return request(cluster.front, "POST", f"/proceed/{id}?owner={owner}", headers=headers)


def refusal(response):
    with response:
        error = json.load(response)["error"]
        return response.status, error["type"], error["message"]


def runs(cluster, id):
    return Counter(call for stream, call, _ in cluster.records("ran") if stream == id)


def saved(cluster, id):
    """What the manual's `on_end` would leave: the highest part, and the first of equals."""
    saves = [save for save in cluster.records("saved") if save[0] == id]
    return saves and ParsedStream.from_dict(max(saves, key=lambda save: save[1])[2])


def wait_for_the_save(cluster, id):
    return wait_until(lambda: (m := saved(cluster, id)) and m.status == "completed" and m, 60, 0.05)


def test_an_approval_counts_once_after_a_restart_and_after_ttl_and_no_forged_one_does(serve):
    cluster = serve(ttl=0.2)
    for id in ("approved", "denied", "superseded"):
        [pending] = message(cluster.front, "POST", f"/turn/{id}?approve=1").pending
        assert (pending.call.id, pending.kind) == ("refund1", "approval")
    message(cluster.front, "POST", "/turn/clock")
    wait_until(lambda: cluster.status("GET", "/turn/clock") == 404)
    cluster.gunicorn.stop()
    cluster = serve()

    yes = {"refund1": True}
    for options, status, cause in [
        ({"approvals": yes | {"other": True}}, 400, "No call with the id 'other'"),
        ({}, 400, "waits for its approval, and got none"),
        ({"approvals": {"refund1": 1}}, 400, "not int"),
        ({"approvals": yes, "owner": 2}, 404, "no turn"),
    ]:
        found, _, text = refusal(proceed(cluster, "approved", **options))
        assert (found, cause in text) == (status, True), text
    with request(cluster.front, "POST", "/turn/superseded?word=1"):
        assert refusal(proceed(cluster, "superseded", approvals=yes))[0] == 409

    with ThreadPoolExecutor(50) as pool:
        responses = list(pool.map(lambda _: proceed(cluster, "approved", approvals=yes), range(50)))
    [winner] = [response for response in responses if response.status == 200]
    assert reassemble(sse.SSESource(winner)).text == WHOLE
    assert {refusal(each)[0] for each in responses if each is not winner} <= {400, 409}
    assert runs(cluster, "approved") == {"look0": 1, "look1": 1, "refund1": 1}

    denied = reassemble(
        sse.SSESource(proceed(cluster, "denied", approvals={"refund1": "Too much"}))
    )
    assert (denied.text, runs(cluster, "denied")["refund1"]) == (WHOLE, 0)
    assert (
        "Too much"
        in [told for id, told in cluster.records("told") if id == "denied"][-1]["content"]
    )


@pytest.mark.parametrize("how", ["KILL", "TERM", "HUP"])
def test_an_answer_outlives_its_worker_whenever_that_goes(serve, how):
    # A turn takes about 2.3 s, and a worker that is told to stop gives it 0.8 s.
    cluster, chance, parts = serve("--graceful-timeout", 2, lease=2), random.Random(how), Counter()
    for number in range(KILLS):
        id = str(number)
        source = sse.connect(f"{cluster.front.url}/turn/{id}?word=0.07&tool=0.3", method="POST")
        reading = in_thread(reassemble, source)
        [pid] = wait_until(lambda id=id: [p for s, _, p in cluster.records("started") if s == id])
        time.sleep(chance.uniform(0, 2.3 if how == "KILL" else 1.4))
        target = cluster.gunicorn.process.pid if how == "HUP" else pid
        os.kill(target, getattr(signal, f"SIG{how}"))
        seen, kept = reading.result(60), wait_for_the_save(cluster, id)
        assert (seen.status, seen.text, seen.blocks) == ("completed", WHOLE, kept.blocks)
        assert set(runs(cluster, id).values()) == {1}
        for done in kept.executions:
            assert done.is_error or runs(cluster, id)[done.call.id] == 1
            assert done.is_error == ("may or may not have taken effect" in done.result)
            parts["calls in doubt"] += done.is_error
        assert (len(kept.executions), kept.usage.input_tokens) == (3, 30)
        parts[max(part for stream, part, _ in cluster.records("started") if stream == id)] += 1
        with suppress(psutil.NoSuchProcess):
            wait_until(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    print(f"turns by their number of parts: {dict(parts)}")
    assert parts[2]


@on_one_store
def test_a_worker_that_starts_later_takes_the_turn_up_with_no_request(serve):
    cluster = serve("--graceful-timeout", 1)
    request(cluster.front, "POST", "/turn/s?word=0.1").close()
    cluster.terminate()
    cluster.gunicorn.process.wait(30)
    assert saved(cluster, "s").error.recovering
    assert wait_for_the_save(serve(), "s").text == WHOLE


@on_one_store
def test_a_turn_that_fits_in_the_grace_is_just_finished(serve):
    cluster = serve()
    with request(cluster.front, "POST", "/turn/s?word=0.03&tool=0.2") as response:
        cluster.terminate()
        assert reassemble(sse.SSESource(response)).text == WHOLE
    assert len(cluster.records("started")) == 1


@on_one_store
def test_a_producer_that_kills_its_worker_each_time_is_given_up(serve):
    cluster = serve(lease=1, max_recoveries=2)
    source = sse.connect(f"{cluster.front.url}/turn/s?word=0.02&fail=die&failures=9", method="POST")
    error = in_thread(reassemble, source).result(60).error
    assert (error.type, error.recovering) == ("producer_lost", False)
    assert ([part for _, part, _ in cluster.records("started")], runs(cluster, "s")) == (
        [1, 2, 3],
        {"look0": 1},
    )


@on_one_store
def test_celery_finishes_the_answer_on_a_retry_and_on_a_redelivery(serve, stack, tmp_path):
    broker = stack.enter_context(redis_server(tmp_path))
    cluster = serve(workers=1, lease=8, env={"BROKER": broker.url})
    command = [
        sys.executable,
        "-m",
        "celery",
        "-A",
        "tests.apps.agent_app:celery",
        "worker",
        "-c",
        "2",
    ]
    command += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    celery = subprocess.Popen(
        command, cwd=ROOT, env=os.environ | cluster.env, start_new_session=True
    )
    stack.callback(celery.wait)
    stack.callback(os.killpg, celery.pid, signal.SIGKILL)
    for fail in ("raise", "die"):
        assert cluster.status("POST", f"/job/{fail}?fail={fail}&failures=1") == 202
    for id in ("raise", "die"):
        assert (wait_for_the_save(cluster, id).text, set(runs(cluster, id).values())) == (
            WHOLE,
            {1},
        )
    wait_until(lambda: sorted(cluster.records("tasks")) == [["die", True], ["raise", True]])
