"""What becomes of turns and readers when a worker is told to stop."""

import os
import signal
import time
from contextlib import suppress

import psutil
import pytest

from essessey_sync import Hub, reassemble
from essessey_sync.sse import SSESource
from tests.apps.scripts import counted
from tests.support.site import read_until_text, records, request, stats, stream
from tests.support.turns import Gated
from tests.support.waiting import in_thread, wait_until

pytestmark = pytest.mark.slow

QUIT_WHILE_QUITTING = """
import signal

def worker_int(worker):
    worker.log.info("The worker is quitting.")
    signal.raise_signal(signal.SIGQUIT)
"""


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path}/turns.db"


def is_accepting(worker):
    with suppress(psutil.NoSuchProcess):
        return any(each.status == psutil.CONN_LISTEN for each in worker.net_connections())
    return False


def is_draining(site, pid):
    """gunicorn 23 drops a connection that it accepts as it stops, so a test waits for this."""
    return not is_accepting(psutil.Process(pid)) and len(site.workers) > 1


def test_a_hup_under_100_live_turns_loses_none(serve, store, tmp_path):
    with serve(store=store, workers=2, threads=4) as site:
        sources = [
            stream(site, "POST", f"/turn/{n}?gate=g&count=50&delay=0.01") for n in range(100)
        ]
        old = site.workers
        site.process.send_signal(signal.SIGHUP)
        wait_until(lambda: not any(map(is_accepting, old)))
        sources.append(stream(site, "GET", "/turn/0"))  # From a new worker.
        (tmp_path / "g").touch()
        messages = list(map(reassemble, sources))
        assert {(each.status, each.text) for each in messages} == {("completed", counted(50))}
        assert not psutil.wait_procs(old, timeout=20)[1]
        assert len(records(tmp_path, "finished")) == 100
        assert "Traceback" not in site.log


def test_workers_are_replaced_while_an_old_one_drains_after_a_hup(serve, store, tmp_path):
    with serve("--max-requests", "5", "--graceful-timeout", "600", store=store) as site:
        source = stream(site, "POST", "/turn/a?gate=g")
        old = stats(site)["pid"]
        site.process.send_signal(signal.SIGHUP)
        wait_until(lambda: site.log.count("Booting worker") == 2)
        wait_until(lambda: is_draining(site, old))
        new = stats(site)["pid"]
        # Past its limit it serves on, because one worker is leaving already.
        assert {stats(site)["pid"] for _ in range(10)} == {new}
        os.kill(new, signal.SIGKILL)
        wait_until(lambda: not psutil.pid_exists(new))
        assert stats(site)["pid"] not in (old, new)
        (tmp_path / "g").touch()
        assert reassemble(source).status == "completed"


def test_a_worker_at_max_requests_is_replaced_before_its_turns_end(serve, store, tmp_path):
    with serve("--max-requests", "2", "--graceful-timeout", "600", store=store) as site:
        source = stream(site, "POST", "/turn/a?gate=g")
        old = stats(site)["pid"]
        wait_until(lambda: is_draining(site, old))
        assert stats(site)["pid"] != old
        (tmp_path / "g").touch()
        assert reassemble(source).status == "completed"
        wait_until(lambda: len(site.workers) == 1)


def test_a_second_signal_does_not_interrupt_a_quick_stop(serve, tmp_path):
    config = tmp_path / "config.py"
    config.write_text(QUIT_WHILE_QUITTING)
    with serve("--config", config, "--graceful-timeout", "600") as site:
        source = stream(site, "POST", "/turn/a?gate=never")
        head = read_until_text(source)
        os.killpg(site.process.pid, signal.SIGINT)  # As a terminal does at Ctrl-C.
        assert reassemble([*head, *source]).error.type == "shutdown"
        assert site.process.wait(20) == 0
        assert site.log.count("is quitting") == 1


@pytest.mark.parametrize("cause", ["TERM", "max-requests"])
def test_a_turn_finishes_past_the_workers_timeout(serve, tmp_path, cause):
    limit = ["--max-requests", "2"] if cause == "max-requests" else []
    with serve("--timeout", "2", *limit) as site:
        source = stream(site, "POST", "/turn/a?gate=g")
        pid = stats(site)["pid"]
        if cause == "TERM":
            site.process.terminate()
        time.sleep(3.5)  # What is tested is that this much time can pass.
        (tmp_path / "g").touch()
        assert reassemble(source).status == "completed"
        assert f"TIMEOUT (pid:{pid})" not in site.log


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])
def test_a_turn_that_does_not_fit_ends_with_a_shutdown_error(serve, store, tmp_path, stop):
    with serve("--graceful-timeout", "3", store=store) as site:
        source = stream(site, "POST", "/turn/a?gate=never")
        head = read_until_text(source)
        site.process.send_signal(stop)
        seen = reassemble([*head, *source])
        assert (seen.text, seen.error.type) == ("0 ", "shutdown")
        assert site.process.wait(20) == 0
    hub = Hub(store)
    assert hub.get("a", owner=1).snapshot() == seen
    assert records(tmp_path, "finished") == [["a", "failed"]]
    hub.close()


def test_saves_that_queue_at_a_deploy_all_get_their_time(serve, store, tmp_path):
    app = "tests.gunicorn.apps:with_slow_saves(0.025)"
    with serve("--graceful-timeout", "10", store=store, app=app) as site:
        for n in range(120):  # Three seconds of saves, one at a time.
            stream(site, "POST", f"/turn/{n}?gate=never").close()
        site.process.terminate()
        assert site.process.wait(20) == 0
        assert "is exiting before" not in site.log
    assert len(records(tmp_path, "finished")) == 120


def test_a_save_that_does_not_fit_is_logged_and_left_to_the_next_worker(serve, store, tmp_path):
    app = "tests.gunicorn.apps:with_slow_saves(600)"
    with serve("--graceful-timeout", "4", store=store, app=app, lease=2) as site:
        source = stream(site, "POST", "/turn/a?gate=never")
        [*_, last] = head = read_until_text(source)
        site.process.terminate()
        assert reassemble([*head, *source]).error.type == "shutdown"
        assert site.process.wait(20) == 0
        assert f"has returned for 1 turns: {last.id.partition('.')[0]}." in site.log
    with serve(store=store, app="tests.gunicorn.apps:with_slow_saves(0)"):  # It gets no request.
        assert wait_until(lambda: records(tmp_path, "finished")) == [["a", "failed"]]


def test_readers_of_another_processs_turn_are_let_go_at_once(serve, store):
    hub, producer = Hub(store), Gated()
    hub.start(producer, stream_id="a", owner=1)
    with serve("--graceful-timeout", "600", store=store) as site:
        source = stream(site, "GET", "/turn/a")
        head = read_until_text(source)
        [worker] = site.workers
        worker.terminate()
        assert list(source) == []
        wait_until(lambda: not is_accepting(worker))
        rest = request(site, "GET", "/turn/a", after=head[-1].id)
        producer.open()
        assert reassemble([*head, *SSESource(rest)]).text == "onetwo"
    hub.close()


def test_streams_on_request_threads_end_in_time_for_a_clean_exit(serve, store):
    hub = Hub(store)
    hub.create(stream_id="unclaimed", owner=1)
    options = {"app": "tests.gunicorn.apps:with_plain_sources()", "store": store, "threads": 3}
    with serve("--graceful-timeout", "2", "--timeout", "600", **options) as site:
        spawned = stream(site, "POST", "/spawn?gate=never")
        head = read_until_text(spawned)
        follower = stream(site, "GET", "/events/unclaimed")
        [worker] = site.workers
        worker.terminate()
        seen = reassemble([*head, *in_thread(list, spawned).result(20)])
        assert (seen.text, seen.error.type) == ("0 ", "shutdown")
        assert in_thread(list, follower).result(20) == []
        assert not psutil.wait_procs([worker], timeout=20)[1]
        assert "Traceback" not in site.log
    hub.close()
