"""What dialects, hidden views and watches cost. The last two run under our gunicorn worker."""

import resource
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import psutil
from flask import Flask, request

from benchmarks.measure import cpu_costs, report, tokens
from benchmarks.server import model
from benchmarks.server.client import Crowd, get
from essessey_sync import Event, InMemorySink, Publisher
from essessey_sync.dialects import find_dialect
from essessey_sync.dialects.sources import translated
from essessey_sync.dialects.translation import Form
from essessey_sync.flask import FlaskHub, sse_response
from essessey_sync.sse.framing import frame
from tests.support.servers import OUR_WORKER, gunicorn

LATE_TOKENS = 10_000
TURNS, PACED_TOKENS, PASSES = 200, 100, 5
WATCHES = 10_000


def text(pub: Publisher, count: int) -> None:
    for token in tokens(count):
        pub.text(token)


def tool_input(pub: Publisher, count: int) -> None:
    with pub.open_tool_call("call", "write_file") as call:
        call.write('{"text": "')
        for _ in range(count):
            call.write("token ")
        call.write('"}')


def tool_rounds(pub: Publisher, count: int) -> None:
    for number in range(count // 9):
        pub.text("Checking.")
        pub.tool_call(f"call_{number}", "weather", {"city": "Oslo"})
        pub.tool_result(f"call_{number}", {"temp_c": 4})


def encode_all(dialect: str | None, events: list[Event]) -> None:
    deque(map(frame, translated(iter(events), Form(find_dialect(dialect)))), maxlen=0)


def measure(produce: Callable[[Publisher, int], None], count: int) -> None:
    sink = InMemorySink()
    with Publisher(sink) as pub:
        produce(pub, count)
    contenders = {
        "ai-sdk": partial(encode_all, "ai-sdk", sink.events),
        "our own wire, framing only": partial(encode_all, None, sink.events),
    }
    work = f"{produce.__name__.replace('_', ' ')}, {count:,} events, CPU per event"
    report(work, cpu_costs(contenders, len(sink.events), rounds=5))


def late_reader() -> None:
    app, sink = Flask(__name__), InMemorySink()
    hub = FlaskHub(app, eager=True)
    turn = hub.start(partial(text, count=LATE_TOKENS), owner=1, sinks=[sink])
    with app.test_request_context():
        late = sse_response(turn, dialect="ai-sdk").get_data()
        live = sse_response(sink.events, dialect="ai-sdk").get_data()
    sizes = {"a late reader": len(late) / 1000, "a reader from the start": len(live) / 1000}
    report(f"ai-sdk, a turn of {LATE_TOKENS:,} tokens, bytes sent", sizes, "KB")


def served(store: str) -> Flask:
    app = Flask(__name__)
    hub = FlaskHub(app, store)

    def hide() -> str:
        return request.args.get("hide", "")

    @app.get("/paced/<int:thoughts>")
    def paced(thoughts):
        def produce(pub):
            for number, token in enumerate(model.paced(PACED_TOKENS)):
                (pub.thinking if number < thoughts else pub.text)(token)

        return sse_response(hub.start(produce, owner=1), hide=hide())

    @app.get("/watch/<owner>")
    def watch(owner):
        return sse_response(hub.watch(owner=owner), hide=hide())

    app.get("/stats")(hub.stats)
    return app


def server(store: str):
    return gunicorn(f"{__name__}:served({store!r})", worker=OUR_WORKER)


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def hidden_view() -> None:
    """With one reader for each turn, so that no reader shares the cost of its view."""
    paths = {
        "plain": "/paced/0",
        "hidden view, with nothing to leave out": "/paced/0?hide=thinking",
        "hidden view, half of it thinking": f"/paced/{PACED_TOKENS // 2}?hide=thinking",
    }
    costs: dict[str, list[float]] = {name: [] for name in paths}
    with server("memory://") as site:
        get(site.port, "/stats")
        (worker,) = site.workers
        for name, path in [*paths.items()] * PASSES:
            crowd, before = Crowd(site.port), cpu_seconds(worker)
            for _ in range(TURNS):
                crowd.add(path)
                crowd.read_for(0.002)
            crowd.read_to_end()
            costs[name].append((cpu_seconds(worker) - before) / TURNS / PACED_TOKENS * 1e6)
            assert all(len([*reader.tokens()]) >= PACED_TOKENS // 2 for reader in crowd.readers)
    medians = {name: statistics.median(each) for name, each in costs.items()}
    report(f"{TURNS} turns at 25 tokens a second, server CPU per event", medians)


def idle_watches() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))
    memory, cpu = {}, {}
    for name, query in {"plain": "", "with hide": "?hide=thinking"}.items():
        with tempfile.TemporaryDirectory() as folder, server(f"sqlite:///{folder}/db") as site:
            crowd = Crowd(site.port)
            for owner in range(100):
                crowd.add(f"/watch/warm{owner}{query}").receive()
            (worker,) = site.workers
            before = worker.memory_info().rss
            for owner in range(WATCHES):
                crowd.add(f"/watch/{owner}{query}").receive()
            memory[name] = (worker.memory_info().rss - before) / WATCHES / 1000
            started = cpu_seconds(worker)
            time.sleep(3)
            cpu[name] = (cpu_seconds(worker) - started) / 3 * 100
            for reader in crowd.readers:
                reader.socket.close()
    report(f"{WATCHES:,} idle watches on SQLite, memory each", memory, "KB")
    report(f"{WATCHES:,} idle watches on SQLite, CPU of them all", cpu, "% of a core")


def main() -> None:
    late_reader()
    hidden_view()
    idle_watches()
    for produce in text, tool_input, tool_rounds:
        for count in 5_000, 50_000:
            measure(produce, count)
