"""A turn made in one process and read in another, through each shared store."""

import json
import multiprocessing
import statistics
import tempfile
import time

import redis

from benchmarks.measure import percentile, report
from benchmarks.server import model
from essessey_sync import Hub
from tests.support.servers import redis_server

FAST_TOKENS = 20_000
PACED_TOKENS = 500
IDLE_SECONDS = 5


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


def serve_as_producer(kind, url, pipe):
    contender = kind(url)
    for key, paced in iter(pipe.recv, None):
        start = time.process_time()
        contender.produce(key, tokens(paced))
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
    runs = [one_turn(contender, pipe, paced=False) for _ in range(6)][1:]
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


def main():
    with tempfile.TemporaryDirectory() as directory, redis_server(directory) as server:
        results = {
            "ours on Redis": measure(Ours, server.url),
            "ours on SQLite": measure(Ours, f"sqlite:///{directory}/turns.db"),
            "XADD per token, blocking XREAD": measure(ByHand, server.url),
        }
    rows = [
        ("One fast turn read from another process, time per event", "µs"),
        ("The same, CPU of both processes per event", "µs"),
        ("Delay across processes at 50 tokens a second, p99", "ms"),
        ("CPU when idle", "%"),
    ]
    for column, (work, unit) in enumerate(rows):
        report(work, {name: figures[column] for name, figures in results.items()}, unit)
