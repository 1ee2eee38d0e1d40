"""Every fault at once, in a seeded order. CHAOS_TURNS=1000 and CHAOS_SEED make a longer run."""

import json
import os
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException

import psutil
import pytest

from essessey_sync import Hub, reassemble
from essessey_sync.sse import SSESource
from essessey_sync.stores.turns import key_for
from tests.apps.scripts import counted
from tests.support.cluster import Cluster
from tests.support.servers import OUR_WORKER, gunicorn
from tests.support.site import app_env, request
from tests.support.waiting import in_thread, wait_until

TURNS = int(os.environ.get("CHAOS_TURNS", 100))
SEED = int(os.environ.get("CHAOS_SEED", 1))
LEASE = 3
CLIENTS = 12
GRACE = 3
TERMINAL = ("message_stop", "error")

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120 + TURNS)]


class Faults:
    def __init__(self, cluster):
        self.cluster = cluster
        self.chance = random.Random(SEED)
        self.done = Counter()
        self.enough = threading.Event()

    def run(self):
        """Do each kind of fault in turn, until there have been enough and one of each."""
        faults = [self.kill, self.freeze, self.hup, self.term, self.outage]
        while not self.enough.is_set():
            for fault in self.chance.sample(faults, len(faults)):
                time.sleep(self.chance.uniform(0.3, 1.2))
                with suppress(psutil.NoSuchProcess, ValueError):  # The worker has just left.
                    fault()
                    self.done[fault.__name__] += 1

    def worker(self):
        workers = wait_until(lambda: self.cluster.gunicorn.workers)
        return self.chance.choice(sorted(workers, key=lambda worker: worker.pid))

    def kill(self):
        self.worker().kill()

    def term(self):
        self.worker().terminate()

    def hup(self):
        self.cluster.gunicorn.process.send_signal(signal.SIGHUP)

    def freeze(self):
        worker = self.worker()  # It may be frozen with SQLite's lock in its hands.
        worker.suspend()
        time.sleep(self.chance.choice([0.3, LEASE + 0.5]))
        worker.resume()

    def outage(self):
        with self.cluster.store.down():
            time.sleep(self.chance.choice([0.3, LEASE]))


def converse(server, number):
    """Start a turn on a stream of its own, and read it to its end, however often that takes."""
    chance, events, path = random.Random(f"{SEED} {number}"), [], f"/turn/{number}"
    plan = {
        "tokens": chance.choice([5, 30, 30, 100]),
        "finish_seconds": chance.choice([0] * 10 + [0.5, 2]),
        "finish_raises": chance.random() < 0.05,
        "save_seconds": chance.choice([0] * 10 + [0.5, 2]),
        "save_raises": chance.random() < 0.2,
    }
    stop_at = chance.randint(3, 30) if chance.random() < 0.2 else None
    deadline = time.monotonic() + 90
    while not events or events[-1].event not in TERMINAL:
        assert time.monotonic() < deadline, f"stream {number} is stuck after {events[-1:]}"
        options = {"after": events[-1].id} if events else {"headers": {"X-Plan": json.dumps(plan)}}
        with (
            suppress(OSError, HTTPException),
            request(server, "GET" if events else "POST", path, **options) as response,
        ):
            assert response.status in (200, 409, 503), response.status
            for event in SSESource(response) if response.status == 200 else ():
                if event.event == "error" and "epoch" in event.json():
                    break  # It is not the store's ending, and a resume will tell.
                events.append(event)
                if len(events) == stop_at:
                    request(server, "DELETE", path).close()
        time.sleep(0.05)
    return events


@pytest.mark.parametrize("kind", ["sqlite", "durable-redis", "durable-cluster", "postgres"])
def test_every_turn_has_one_ending_that_on_end_got_and_no_stream_stays_taken(
    store, tmp_path, stack
):
    env = app_env(tmp_path, store=store.url, lease=LEASE)
    options = "--preload", "--graceful-timeout", GRACE
    server = gunicorn("tests.apps.chaos_app:app", *options, worker=OUR_WORKER, workers=3, env=env)
    cluster = Cluster(stack.enter_context(server), server, store, tmp_path, env)
    faults = Faults(cluster)
    breaking = in_thread(faults.run)
    with ThreadPoolExecutor(CLIENTS) as clients:
        try:
            seen = list(clients.map(lambda number: converse(server, number), range(TURNS)))
        finally:
            faults.enough.set()
    breaking.result(60)

    hub = stack.enter_context(closing(Hub(store.url, lease=LEASE)))
    time.sleep(LEASE)
    assert [n for n in range(TURNS) if hub.find(n, owner=1, live=True)] == []

    records = hub.runtime().store.owned(key_for("1"))
    stored = {r.id: list(hub.get(r.stream_id, owner=1).events(f"{r.id}.0")) for r in records}
    for events in stored.values():
        assert [event for event in events if event.event in TERMINAL] == events[-1:]
    for *events, terminal in seen:
        *log, ending = stored[terminal.id.partition(".")[0]]
        assert terminal == ending
        if ending.id.endswith(".lost"):  # The producer's own readers can be ahead of the store.
            assert events[: len(log)] == log
        else:
            assert events == log
        text = reassemble(events).text
        assert text == counted(len(text.split()))

    wait_until(lambda: {id for (id,) in cluster.records("saved")} >= stored.keys(), 60, 0.2)
    given = defaultdict(list)
    for id, message in cluster.records("given"):
        given[id].append((message["status"], message["error"], message["blocks"]))
    for id, events in stored.items():
        message = reassemble(events).to_dict()
        ending = message["status"], message["error"], message["blocks"]
        # A worker that exits during an outage saves what it has, and says so.
        spare = server.log.count(f"on_end gets an ending of turn {id} that the store lacks")
        assert given[id].count(ending) >= max(1, len(given[id]) - spare), id

    errors = (reassemble(events).error for events in stored.values())
    endings = Counter(error.type if error else "no error" for error in errors)
    calls = sum(map(len, given.values()))
    print(f"{len(stored)} turns {dict(endings)}, {calls} calls of on_end, {dict(faults.done)}")
