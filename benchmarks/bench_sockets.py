"""WebSockets against `websockets` on uvloop, and what open streams cost an ordinary request."""

import time

from benchmarks.bench_server import (
    IDLE_READERS,
    PASSES,
    READERS,
    SHARED_TOKENS,
    delays,
    measure,
    show,
)
from benchmarks.measure import cpu_seconds, percentile, table
from benchmarks.server import model
from benchmarks.server.client import Crowd, Reader, get
from benchmarks.server.running import module_server, on_its_own_core, two_cores
from benchmarks.sockets.client import WebSocketReader
from tests.support.servers import OUR_WORKER, gunicorn

STREAMS, REQUESTS = 200, 400
KINDS = {
    "sse": "SSE",
    "ws": "WebSocket",
    "wrapped": "SSE under an unknown wrapper",
    "spawn": "SSE of a spawn",
}


def ours():
    app = "benchmarks.sockets.ours:app"
    return gunicorn(app, worker=OUR_WORKER, threads=8, env={"STORE": "memory://"})


SITES = {
    "our worker, Flask": ours,
    "websockets on uvloop": lambda: module_server("benchmarks.sockets.on_websockets"),
}
FLOOR = {
    "a bare loop of send calls": lambda: module_server("benchmarks.sockets.bare"),
}


def join(crowd, kind, path, count):
    for number in range(count):
        crowd.add(f"/{kind}/{path}", WebSocketReader if kind == "ws" else Reader).receive()
        if number % 20 == 0:
            crowd.read_for(0.001)  # Those that have joined answer their pings.


def fan_out(port, process):
    get(port, "/open")
    crowd, before = Crowd(port), cpu_seconds(process)
    join(crowd, "ws", "join", READERS)
    crowd.read_for(0.2)
    connected = cpu_seconds(process)
    get(port, f"/go?count={SHARED_TOKENS}")
    crowd.read_to_end()
    spent = cpu_seconds(process) - connected
    yield "CPU per delivery, µs", spent * 1e6 / READERS / SHARED_TOKENS
    yield "p99 delay, ms", percentile(delays(crowd, SHARED_TOKENS), 99)
    yield "CPU to connect, µs", (connected - before) * 1e6 / READERS


def idle(port, process):
    get(port, "/open")
    crowd, memory, threads = Crowd(port), process.memory_info().rss, process.num_threads()
    join(crowd, "ws", "join", IDLE_READERS)
    crowd.read_for(0.2)
    yield "KB each", (process.memory_info().rss - memory) / IDLE_READERS / 1000
    yield "threads added", process.num_threads() - threads
    get(port, "/go?count=1")
    crowd.read_to_end()
    delays(crowd, 1)


def request_times(paths):
    """Return the median and p99 of an ordinary request, in ms, while these streams are open."""
    with on_its_own_core(ours()) as (port, _), Crowd(port) as crowd:
        get(port, "/open")
        for kind, path in paths.items():
            join(crowd, kind, path, STREAMS)
        times = []
        for _ in range(REQUESTS):
            assert not (crowd.read_for(0.004) and paths), "the streams have ended"
            start = time.perf_counter()
            get(port, "/ping")
            times.append((time.perf_counter() - start) * 1000)
    return [f"{percentile(times, percent):.1f}" for percent in (50, 99)]


def main():
    live = f"paced?count={round(120 / model.INTERVAL)}"
    waiting = {kind: "waiting" if kind == "spawn" else "join" for kind in KINDS}
    loads = {"none": {}, f"{STREAMS} of each kind, all waiting": waiting}
    loads |= {f"{STREAMS} live turns: {name}": {kind: live} for kind, name in KINDS.items()}
    with two_cores():
        show(f"One turn with {READERS:,} WebSockets", measure(SITES | FLOOR, [fan_out], PASSES))
        show(f"{IDLE_READERS:,} idle WebSockets", measure(SITES, [idle], 1))
        rows = [[name, *request_times(paths)] for name, paths in loads.items()]
        table(["Open streams on --threads 8", "an ordinary request, ms", "p99"], rows)
