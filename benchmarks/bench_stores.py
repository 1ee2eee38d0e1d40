"""A turn made in one process and read in another, through each shared store."""

import json
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from contextlib import ExitStack

import psutil
import psycopg
import redis

from benchmarks.measure import percentile, report
from benchmarks.server import model
from essessey_sync import Hub
from tests.support.servers import pgbouncer_server, postgres_server, redis_server

FAST_TOKENS = 20_000
PACED_TOKENS = 500
IDLE_SECONDS = 5
LIVE_TURNS = 300
LIVE_SECONDS = 5


def tokens(paced):
    if not paced:
        yield from model.fast(FAST_TOKENS)
        return
    for _ in range(PACED_TOKENS):
        time.sleep(1 / 50)
        yield model.stamp()


class Ours:
    def __init__(self, url):
        self._hub = Hub(url)

    def open(self):
        turn = self._hub.create(owner=1)
        return turn.id, (event.data for event in turn.events())

    def produce(self, key, tokens):
        self._hub.run(key, lambda pub: [pub.text(token) for token in tokens])


class ByHand:
    """An XADD for each token, and a blocking XREAD."""

    def __init__(self, url):
        self._redis = redis.Redis.from_url(url)

    def open(self):
        key = f"by-hand:{time.monotonic_ns()}"
        return key, self._read(key)

    def _read(self, key):
        last = "0"
        while True:
            for _, entries in self._redis.xread({key: last}, block=2000):
                for last, fields in entries:  # noqa: B007
                    if not fields[b"data"]:
                        return
                    yield fields[b"data"]

    def produce(self, key, tokens):
        for token in tokens:
            self._redis.xadd(key, {"data": model.payload(token)})
        self._redis.xadd(key, {"data": ""})


class ByNotify:
    """An INSERT and a NOTIFY for each token, in one commit, and a LISTEN that then selects."""

    def __init__(self, url):
        self._db = psycopg.connect(url, autocommit=True)

    def open(self):
        key = f"by_hand_{time.monotonic_ns()}"
        self._db.execute(f"CREATE TABLE {key} (n serial PRIMARY KEY, data bytea); LISTEN {key}")
        return key, self._read(key)

    def _read(self, key):
        last, query = 0, f"SELECT n, data FROM {key} WHERE n > %s ORDER BY n"
        while True:
            list(self._db.notifies(timeout=2, stop_after=1))
            for last, data in self._db.execute(query, [last]):  # noqa: B007, B020
                if not data:
                    return
                yield data

    def produce(self, key, tokens):
        add = f"WITH _ AS (INSERT INTO {key} (data) VALUES (%s)) SELECT pg_notify('{key}', '')"
        for token in tokens:
            self._db.execute(add, [model.payload(token)])
        self._db.execute(add, [b""])


def serve_as_producer(kind, url, pipe):
    contender = kind(url)
    for key, paced in iter(pipe.recv, None):
        start = time.process_time()
        try:
            contender.produce(key, tokens(paced))
        except Exception:
            os.kill(os.getppid(), signal.SIGINT)  # Or the reader would wait for ever.
            raise
        pipe.send(time.process_time() - start)


def one_turn(contender, pipe, paced):
    """Return the tokens with their times of arrival, the seconds, and both processes' CPU."""
    key, payloads = contender.open()
    start, cpu = time.perf_counter(), time.process_time()
    pipe.send((key, paced))
    arrived = [(data, time.monotonic_ns()) for data in payloads]
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu + pipe.recv()
    deltas = [(json.loads(data), at) for data, at in arrived if b'"text_delta"' in data]
    return [(payload["delta"]["text"], at) for payload, at in deltas], seconds, cpu


def measure(kind, url):
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    producer = context.Process(target=serve_as_producer, args=(kind, url, far_end), daemon=True)
    producer.start()
    contender = kind(url)
    rounds = 2 if kind is ByNotify else 6  # Each of its tokens waits for the disk.
    runs = [one_turn(contender, pipe, paced=False) for _ in range(rounds)][1:]
    assert all([text for text, _ in got] == list(tokens(False)) for got, _, _ in runs)
    got, _, _ = one_turn(contender, pipe, paced=True)
    assert len(got) == PACED_TOKENS
    pipe.send(None)
    producer.join(30)
    start = time.process_time()
    time.sleep(IDLE_SECONDS)
    idle = (time.process_time() - start) / IDLE_SECONDS * 100
    if kind is Ours:
        contender._hub.close()
    return (
        statistics.median(seconds for _, seconds, _ in runs) / FAST_TOKENS * 1e6,
        statistics.median(cpu for _, _, cpu in runs) / FAST_TOKENS * 1e6,
        percentile([(at - int(text)) / 1e6 for text, at in got], 99),
        idle,
    )


def produce_many(url, name):
    """Produce half of the live turns, each read here, as a worker that serves them would."""
    hub = Hub(url)
    count = round((LIVE_SECONDS + 4) / model.INTERVAL)
    turns = [
        hub.start(lambda pub: [pub.text(token) for token in model.paced(count)], owner=f"{name}{n}")
        for n in range(LIVE_TURNS // 2)
    ]
    for source in [turn.events() for turn in turns]:
        assert list(source)[-1].event == "message_stop"
    hub.close()


def cpu_seconds(*pids):
    """The CPU time of these processes and of their children, living or not."""
    parents = [psutil.Process(pid) for pid in pids]
    family = [*parents, *(child for parent in parents for child in parent.children())]
    return sum(sum(process.cpu_times()[:4]) for process in family)


def with_many_turns(server, commits=lambda: 0):
    """Return the workers' and the store's CPU in percent, and the commits a second."""
    context = multiprocessing.get_context("spawn")
    workers = [context.Process(target=produce_many, args=(server.url, name)) for name in "ab"]
    for worker in workers:
        worker.start()

    def readings():
        ours = cpu_seconds(*(worker.pid for worker in workers))
        return time.monotonic(), ours * 100, cpu_seconds(server.process.pid) * 100, commits()

    time.sleep(3)
    before = readings()
    time.sleep(LIVE_SECONDS)
    seconds, *amounts = (now - then for now, then in zip(readings(), before, strict=True))
    for worker in workers:
        worker.join(60)
        assert worker.exitcode == 0
    return [amount / seconds for amount in amounts]


def report_many_turns(redis, postgres):
    query = "SELECT xact_commit FROM pg_stat_database WHERE datname = current_database()"
    with psycopg.connect(postgres.url, autocommit=True) as db:
        on_postgres = with_many_turns(postgres, lambda: db.execute(query).fetchone()[0])
    on_redis = with_many_turns(redis)
    work = f"{LIVE_TURNS} live turns in two processes"
    for column, whose in enumerate(("their CPU", "the store's CPU")):
        figures = {"ours on Redis": on_redis[column], "ours on Postgres": on_postgres[column]}
        report(f"{work}, {whose}", figures, "%")
    report(f"{work}, commits with those that only read", {"ours on Postgres": on_postgres[2]}, "/s")


def main():
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        redis = stack.enter_context(redis_server(directory))
        postgres = stack.enter_context(postgres_server(durable=True))
        pooler = stack.enter_context(pgbouncer_server(postgres))
        report_many_turns(redis, postgres)
        results = {
            "ours on Redis": measure(Ours, redis.url),
            "ours on SQLite": measure(Ours, f"sqlite:///{directory}/turns.db"),
            "ours on Postgres": measure(Ours, postgres.url),
            "ours through PgBouncer": measure(Ours, pooler.url),
            "XADD per token, blocking XREAD": measure(ByHand, redis.url),
            "INSERT and NOTIFY per token": measure(ByNotify, postgres.url),
        }
    rows = [
        ("One fast turn read from another process, time per event", "µs"),
        ("The same, CPU of both processes per event", "µs"),
        ("Delay across processes at 50 tokens a second, p99", "ms"),
        ("CPU when idle", "%"),
    ]
    for column, (work, unit) in enumerate(rows):
        report(work, {name: figures[column] for name, figures in results.items()}, unit)
