"""The fake model, and what both apps share."""

import json
import os
import threading
import time
from pathlib import Path

from tests.support.turns import rich_turn


def scratch(name):
    return Path(os.environ["SCRATCH"], name)


def record(kind, *fields):
    # Not pathlib, whose interning of names would show in the test for leaks.
    with open(os.path.join(os.environ["SCRATCH"], kind), "a") as file:
        file.write(json.dumps(fields) + "\n")


def counted(count):
    return "".join(f"{n} " for n in range(count))


def producer(query):
    """With `count`, says so many numbers, `delay` apart, each followed by `pad` dots.

    With `gate`, it waits after the first until that file exists. With neither, it is `rich_turn`.
    """
    count, delay, gate = int(query.get("count", 2)), float(query.get("delay", 0)), query.get("gate")
    padding = "." * int(query.get("pad", 0))
    is_rich = "count" not in query and not gate

    def produce(pub):
        record("started", pub.stream_id, os.getpid())
        if is_rich:
            return rich_turn(pub)
        for n in range(count):
            pub.text(f"{n} {padding}")
            while n == 0 and gate and not scratch(gate).exists() and not pub.cancelled:
                time.sleep(0.02)
            if delay:
                time.sleep(delay)
        return None

    return produce


def save(message):
    record("finished", message.stream_id, message.status)


def hub_options():
    options = json.loads(os.environ.get("HUB", "{}"))
    if options.pop("on_end", False):
        options["on_end"] = lambda turn: record("ended", turn.stream_id, turn.status)
    return options | {"on_lost": lambda turn: record("lost", turn.stream_id)}


def stats(hub):
    return {"pid": os.getpid(), "threads": threading.active_count(), **hub.stats()}
