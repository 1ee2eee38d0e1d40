"""End to end: the server's CPU, on one core, with this process as the client on another."""

import os
import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager

import psutil

from benchmarks.measure import percentile, report
from benchmarks.server import model
from benchmarks.server.client import Crowd, get
from tests.support.servers import OUR_WORKER, Server, free_port, gunicorn, redis_server

FAST_TOKENS = 100_000
TURNS, PACED_TOKENS = 300, 250
READERS, SHARED_TOKENS = 1000, 50
IDLE_READERS = 10_000
PASSES = 3


@contextmanager
def cpu_time(process, spent):
    before = sum(process.cpu_times()[:2])
    yield
    spent.append((sum(process.cpu_times()[:2]) - before) * 1e6)


def delays(crowd, count):
    """Check that each reader got every token, and return how late each was, in ms."""
    found = []
    for reader in crowd.readers:
        tokens = [(int(text), came) for text, came in reader.tokens()]
        assert len({made for made, _ in tokens}) == len(tokens) == count
        assert tokens == sorted(tokens)
        found += [(came - made) / 1e6 for made, came in tokens]
    return found


def one_fast_turn(port, process):
    spent = []
    for _ in range(3):
        with cpu_time(process, spent):
            reader = get(port, f"/fast?count={FAST_TOKENS}")
        assert [text for text, _ in reader.tokens()] == list(model.fast(FAST_TOKENS))
    yield "One turn at full speed, CPU per event", "µs", statistics.median(spent) / FAST_TOKENS


def many_paced_turns(port, process):
    crowd, spent = Crowd(port), []
    with cpu_time(process, spent):
        for _ in range(TURNS):
            crowd.add(f"/paced?count={PACED_TOKENS}")
            crowd.read_for(0.002)
        crowd.read_to_end()
    work = f"{TURNS} turns at 25 tokens a second"
    yield f"{work}, CPU per event", "µs", spent[0] / TURNS / PACED_TOKENS
    yield f"{work}, p99 delay", "ms", percentile(delays(crowd, PACED_TOKENS), 99)


def gather(port, count):
    get(port, "/open")
    crowd = Crowd(port)
    for _ in range(count):
        crowd.add("/join").receive()
    return crowd


def one_shared_turn(port, process):
    crowd, spent = gather(port, READERS), []
    with cpu_time(process, spent):
        get(port, f"/go?count={SHARED_TOKENS}")
        crowd.read_to_end()
    delays(crowd, SHARED_TOKENS)
    work = f"One turn with {READERS:,} readers, CPU per delivery"
    yield work, "µs", spent[0] / READERS / SHARED_TOKENS


def idle_readers(port, process):
    memory, threads = process.memory_info().rss, process.num_threads()
    crowd = gather(port, IDLE_READERS)
    work = f"{IDLE_READERS:,} idle readers"
    yield f"{work}, memory each", "KB", (process.memory_info().rss - memory) / IDLE_READERS / 1000
    yield f"{work}, threads added (the turn has one)", "threads", process.num_threads() - threads
    times = []
    for _ in range(200):
        start = time.perf_counter()
        get(port, "/ping")
        times.append((time.perf_counter() - start) * 1000)
    yield f"{work}, p99 of an ordinary request", "ms", percentile(times, 99)
    get(port, "/go?count=1")
    crowd.read_to_end()
    delays(crowd, 1)


def warm_up(port):
    crowd = Crowd(port)
    for _ in range(16):
        crowd.add("/paced?count=2")
    crowd.read_to_end()


def contenders(directory, redis):
    """Yield names, servers and their workloads. Idle readers come first, on unused memory."""
    streaming = [one_fast_turn, many_paced_turns, one_shared_turn]
    everything = [idle_readers, *streaming]
    thread_each = {"worker": "gthread", "threads": READERS + 50}
    roomy = "--worker-connections", READERS * 2
    stores = {"memory": "memory://", "SQLite": f"sqlite:///{directory}/db", "Redis": redis.url}
    for framework in ("Flask", "Django"):
        app = f"benchmarks.server.ours:{framework.lower()}_app()"
        for store, url in stores.items():
            server = gunicorn(app, worker=OUR_WORKER, env={"STORE": url})
            yield f"ours, {framework}, {store}", server, everything
    app, env = "benchmarks.server.ours:flask_app()", {"STORE": "memory://"}
    yield "ours on plain gthread", gunicorn(app, *roomy, env=env, **thread_each), streaming
    app = "benchmarks.server.by_hand:app"
    yield "hand-written Flask", gunicorn(app, *roomy, **thread_each), streaming
    uvicorn = "uvicorn", "benchmarks.server.on_starlette:app", "--no-access-log", "--port"
    yield "sse-starlette", module_server(*uvicorn), everything
    yield "bare threads, no framework", module_server("benchmarks.server.bare"), [many_paced_turns]


def module_server(*words):
    port = free_port()
    return Server([sys.executable, "-m", *words, port], port)


def one_pass(server_cores, client_cores):
    """Yield the figures of every contender, each on a new server."""
    os.sched_setaffinity(0, client_cores)  # Redis runs there too.
    with tempfile.TemporaryDirectory() as directory, redis_server(directory) as redis:
        for name, server, workloads in contenders(directory, redis):
            os.sched_setaffinity(0, server_cores)  # For the server to inherit.
            with server:
                os.sched_setaffinity(0, client_cores)
                warm_up(server.port)
                [process] = server.workers or [psutil.Process(server.process.pid)]
                for workload in workloads:
                    for work, unit, figure in workload(server.port, process):
                        yield name, (work, unit), figure


def main():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))
    cores = sorted(os.sched_getaffinity(0))
    results = defaultdict(lambda: defaultdict(list))
    for number in range(1, PASSES + 1):
        print(f"Pass {number} of {PASSES}", flush=True)
        for name, row, figure in one_pass(cores[:1], cores[1:] or cores):
            results[row][name].append(figure)
    os.sched_setaffinity(0, cores)
    for (work, unit), figures in results.items():
        report(work, {name: statistics.median(each) for name, each in figures.items()}, unit)
