"""Serving with no model's stream to read: the server's CPU, on a core of its own.

`python -m benchmarks.bench_server WORD...` runs one pass of the sites that have a word in their
name.
"""

import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial

from benchmarks.measure import cpu_seconds, percentile, table
from benchmarks.server import model
from benchmarks.server.client import Crowd, get
from benchmarks.server.running import on_its_own_core, two_cores, uvicorn
from tests.support.servers import OUR_WORKER, gunicorn, redis_server

FAST_TOKENS, FAST_RUNS = 100_000, 3
TURNS, PACED_TOKENS = 300, 250
READERS, SHARED_TOKENS = 1000, 50
IDLE_READERS = 10_000
PASSES = 3


def delays(crowd, count):
    """Check that each reader got every token, and return how late each was, in ms."""
    found = []
    for reader in crowd.readers:
        tokens = [(int(text), came) for text, came in reader.tokens()]
        assert len({made for made, _ in tokens}) == len(tokens) == count
        assert tokens == sorted(tokens)
        found += [(came - made) / 1e6 for made, came in tokens]
    return found


def cpu_once_idle(process):
    """Wait for the work that a server has put off, which would count against the next workload."""
    while True:
        before = cpu_seconds(process)
        time.sleep(1.1)
        if cpu_seconds(process) - before < 0.02:
            return before


# Each workload yields the names of columns with their figures.


def one_fast_turn(port, process):
    for _ in range(FAST_RUNS):
        before = cpu_seconds(process)
        reader = get(port, f"/fast?count={FAST_TOKENS}")
        yield "one fast turn, µs", (cpu_seconds(process) - before) * 1e6 / FAST_TOKENS
    before = cpu_seconds(process)
    assert [text for text, _ in reader.tokens()] == list(model.fast(FAST_TOKENS))
    later = cpu_once_idle(process) - before
    yield "compressing it later", later * 1e6 / FAST_TOKENS / FAST_RUNS


def sleeping_producers(port, process):
    crowd, before = Crowd(port), cpu_seconds(process)
    for _ in range(TURNS):
        crowd.add(f"/paced?count={PACED_TOKENS}")
        crowd.read_for(0.002)
    crowd.read_to_end()
    spent = (cpu_once_idle(process) - before) * 1e6
    yield f"{TURNS} sleeping producers, µs", spent / TURNS / PACED_TOKENS
    yield "their p99 delay, ms", percentile(delays(crowd, PACED_TOKENS), 99)


def gather(port, count):
    get(port, "/open")
    crowd = Crowd(port)
    for _ in range(count):
        crowd.add("/join").receive()
    return crowd


def one_shared_turn(port, process):
    before = cpu_seconds(process)
    crowd = gather(port, READERS)
    connected = cpu_seconds(process)
    get(port, f"/go?count={SHARED_TOKENS}")
    crowd.read_to_end()
    spent = (cpu_seconds(process) - before) * 1e6
    yield f"{READERS:,} readers, µs", spent / READERS / SHARED_TOKENS
    yield "of that, connecting", (connected - before) * 1e6 / READERS / SHARED_TOKENS
    yield "the readers' p99 delay, ms", percentile(delays(crowd, SHARED_TOKENS), 99)


def empty_requests(port, process):
    """What the framework and the server take from each reader before any stream begins."""
    before = cpu_seconds(process)
    for _ in range(READERS):
        get(port, "/ping")
    yield "an empty request, µs", (cpu_seconds(process) - before) * 1e6 / READERS


def idle_readers(port, process):
    memory, threads = process.memory_info().rss, process.num_threads()
    crowd = gather(port, IDLE_READERS)
    yield "KB each", (process.memory_info().rss - memory) / IDLE_READERS / 1000
    yield "threads added, the turn's included", process.num_threads() - threads
    times = []
    for _ in range(200):
        start = time.perf_counter()
        get(port, "/ping")
        times.append((time.perf_counter() - start) * 1000)
    yield "p99 of an ordinary request, ms", percentile(times, 99)
    get(port, "/go?count=1")
    crowd.read_to_end()
    delays(crowd, 1)


def sites(directory, redis):
    """Return, by name, the functions that make each site's server."""

    def ours(framework, store, *options, worker=OUR_WORKER, **more):
        app = f"benchmarks.server.ours:{framework}_app()"
        return partial(gunicorn, app, *options, worker=worker, env={"STORE": store}, **more)

    roomy = "--worker-connections", READERS * 2
    thread_each = {"worker": "gthread", "threads": READERS + 50}
    return {
        "our worker, Flask, memory": ours("flask", "memory://"),
        "our worker, Flask, Redis": ours("flask", redis.url),
        "our worker, Django, SQLite": ours("django", f"sqlite:///{directory}/db"),
        "ours on plain gthread": ours("flask", "memory://", *roomy, **thread_each),
        "Flask generators on gthread": partial(
            gunicorn, "benchmarks.server.by_hand:app", *roomy, **thread_each
        ),
        "sse-starlette": partial(uvicorn, "benchmarks.server.on_starlette:app"),
    }


def measure(chosen, workloads, passes):
    """Return each site's figures by column. Each pass has a new server."""
    figures = defaultdict(lambda: defaultdict(list))
    for name, make_server in [*chosen.items()] * passes:
        with on_its_own_core(make_server()) as (port, process):
            crowd = Crowd(port)
            for _ in range(16):
                crowd.add("/paced?count=2")
            crowd.read_to_end()
            for workload in workloads:
                for column, figure in workload(port, process):
                    figures[name][column].append(figure)
    return figures


def show(title, figures):
    def cell(column, values):
        spread = f" ({min(values):.1f}–{max(values):.1f})" if "fast" in column else ""
        return f"{statistics.median(values):.1f}{spread}"

    rows = [[name, *map(cell, found, found.values())] for name, found in figures.items()]
    table([title, *next(iter(figures.values()))], rows)


def main(words=(), passes=PASSES):
    with two_cores(), tempfile.TemporaryDirectory() as directory, redis_server(directory) as redis:
        everyone = sites(directory, redis)
        chosen = {name: everyone[name] for name in everyone if re.search("|".join(words), name)}
        streaming = one_fast_turn, sleeping_producers, one_shared_turn, empty_requests
        show("CPU per event delivered", measure(chosen, streaming, passes))
        if not words:
            idle = {name: everyone[name] for name in ("our worker, Flask, memory", "sse-starlette")}
            show(f"{IDLE_READERS:,} idle readers of one turn", measure(idle, [idle_readers], 1))


if __name__ == "__main__":
    main(sys.argv[1:], passes=1)
