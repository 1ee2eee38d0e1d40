"""A model's TLS stream in and SSE out, in the steady state. The server has one core to itself.

`python -m benchmarks.bench_real_job WORD...` runs one pass of the sites that have a word in their
name.
"""

import os
import re
import socket
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import psutil

from benchmarks.measure import cpu_seconds, percentile, table
from benchmarks.server.client import Crowd, get
from benchmarks.server.running import module_server, on_its_own_core, two_cores, uvicorn
from tests.support.certificates import self_signed
from tests.support.servers import OUR_WORKER, gunicorn, redis_server

TURNS, RATE, SECONDS = 300, 25, 3
PASSES = 5
MAX_P99_MS = 100
STEP = 1.1  # By how much the turns grow in the search for the most.
FIRST_TOKENS_A_SECOND = 15_000  # Where that search starts.
SEARCHED = ("ours, memory", "sse-starlette, aiohttp and json", "Starlette, aiohttp and msgspec")
_find_stamps = re.compile(rb'"text":"(\d{15}) "').findall


def sites(env, redis):
    """Return, by name, the functions that make each site's server."""

    def ours(store, client="OpenAI"):
        app = f"benchmarks.real_job.ours:app({client!r})"
        return partial(gunicorn, app, worker=OUR_WORKER, env=env | {"STORE": store})

    def peer(app):
        return partial(uvicorn, f"benchmarks.real_job.peers:{app}", env=env)

    generator = "benchmarks.real_job.peers:flask_generator()"
    return {
        "ours, memory": ours("memory://"),
        "ours, Redis": ours(redis.url),
        "ours, memory, AsyncOpenAI": ours("memory://", "AsyncOpenAI"),
        "sse-starlette, AsyncOpenAI as it comes": peer("sdk"),
        "sse-starlette, AsyncOpenAI on aiohttp": peer("sdk_on_aiohttp"),
        "sse-starlette, aiohttp and json": peer("no_sdk"),
        "Starlette, aiohttp and msgspec": peer("by_hand"),
        "Flask, a generator over OpenAI": partial(gunicorn, generator, threads=TURNS + 9, env=env),
        "a bare loop of reads and sends": partial(
            module_server, "benchmarks.real_job.bare", env=env
        ),
    }


@contextmanager
def surroundings():
    """Start the model's host and Redis, and yield the sites."""
    with two_cores(), tempfile.TemporaryDirectory() as folder:
        pem = self_signed(folder)
        with module_server("benchmarks.real_job.host", pem) as host, redis_server(folder) as redis:
            url = f"https://127.0.0.1:{host.port}"
            yield sites({"MODEL_URL": url, "SSL_CERT_FILE": pem, "NO_PROXY": "*"}, redis)


@contextmanager
def warmed_up(make_server):
    with on_its_own_core(make_server()) as (port, process):
        for _ in range(8):
            assert len(list(get(port, "/?count=3&rate=1000&together=1").tokens())) == 4
        with Crowd(port) as crowd:
            yield crowd, process


def start_turns(crowd, count, rate, timed_one_in=1, patience=90):
    """Add turns until there are `count`, a few at a time, and let the server settle.

    Returns False if the server is too busy to start them.
    """
    path = f"/?count=100000&rate={rate}&together={count - len(crowd.readers)}"
    starting, deadline = [], time.monotonic() + patience
    while len(crowd.readers) < count:
        starting.append(reader := crowd.add(path))
        reader.is_timed = len(crowd.readers) % timed_one_in == 0
        while len(starting) >= 16 or (starting and len(crowd.readers) == count):
            if time.monotonic() > deadline:
                return False
            crowd.read_for(0.005)
            for reader in [each for each in starting if each.has_token()]:
                starting.remove(reader)
                if not reader.is_timed:  # It is read in large pieces, which spares the client.
                    reader.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 16_384)
    crowd.read_for(0.7)
    return True


def delays_for(crowd, seconds):
    """Read, and return how late each timed reader's tokens were, in ms."""
    marks = {reader: len(reader.pieces) for reader in crowd.readers if reader.is_timed}
    crowd.read_for(seconds)
    return [
        (came - int(due)) / 1e6
        for reader, mark in marks.items()
        for came, data in reader.pieces[mark:]
        for due in _find_stamps(data)
    ]


def steady_state(make_server):
    with warmed_up(make_server) as (crowd, process):
        start_turns(crowd, 1, RATE)
        alone = statistics.median(delays_for(crowd, 0.5))
        memory = process.memory_info().rss
        assert start_turns(crowd, TURNS, RATE)
        before = cpu_seconds(process)
        delays = delays_for(crowd, SECONDS)
        spent = cpu_seconds(process) - before
        memory = process.memory_info().rss - memory
    for reader in crowd.readers:
        stamps = [int(text) for text, _ in reader.tokens()][1:]
        assert {later - earlier for earlier, later in pairwise(stamps)} == {10**9 // RATE}
    return spent / len(delays) * 1e6, percentile(delays, 99), alone, memory / TURNS / 1000


def most_turns(make_server, rate):
    """Return the most turns that kept the delay, and how busy the other cores were at the next."""
    kept, count = 0, FIRST_TOKENS_A_SECOND / rate
    with warmed_up(make_server) as (crowd, _):
        while count <= 9000:
            psutil.cpu_percent(percpu=True)
            if not start_turns(crowd, round(count), rate, timed_one_in=10, patience=10):
                break
            if not any(keeps_up(crowd, rate) for _ in range(4)):  # Starting leaves a backlog.
                break
            kept, count = round(count), count * STEP
        busy = psutil.cpu_percent(percpu=True)
    return kept, max(busy[core] for core in os.sched_getaffinity(0))


def keeps_up(crowd, rate):
    delays = delays_for(crowd, 1)
    expected = rate * sum(reader.is_timed for reader in crowd.readers)
    return len(delays) > 0.9 * expected and percentile(delays, 99) < MAX_P99_MS


def compare_steady_states(chosen, passes):
    runs = defaultdict(list)
    for _ in range(passes):
        for name, make_server in chosen.items():
            runs[name].append(steady_state(make_server))
    medians = {name: list(map(statistics.median, zip(*runs[name], strict=True))) for name in runs}
    ours = next(iter(medians.values()))[0]
    work = f"{TURNS} turns at {RATE} tokens a second"
    rows = [
        [name, f"{cpu:.0f} µs", f"{cpu / ours:.1f}x", f"{p99:.0f} ms", f"{one:.1f} ms", f"{kb:.0f}"]
        for name, (cpu, p99, one, kb) in medians.items()
    ]
    table([work, "CPU per token", "ratio", "p99 delay", "a lone turn's delay", "KB a turn"], rows)


def compare_most_turns(chosen):
    def cell(name, rate):
        kept, busy = most_turns(chosen[name], rate)
        return f"{kept:,}" + (" (the host and the client were at their limit)" if busy > 95 else "")

    table(
        [f"most turns at a p99 under {MAX_P99_MS} ms", "25 tokens a second", "100 tokens a second"],
        [[name, cell(name, 25), cell(name, 100)] for name in SEARCHED if name in chosen],
    )


def main():
    with surroundings() as everyone:
        compare_steady_states(everyone, PASSES)
        compare_most_turns(everyone)


if __name__ == "__main__":
    with surroundings() as everyone:
        is_named = re.compile("|".join(sys.argv[1:])).search
        compare_steady_states({name: everyone[name] for name in filter(is_named, everyone)}, 1)
