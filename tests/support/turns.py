"""Turns to test with."""

import threading
from concurrent.futures import Future

import pytest

from essessey_sync import InMemorySink, Publisher, StoreUnavailable, TurnFailed

in_memory = pytest.mark.parametrize("store_url", ["memory"], indirect=True)


def rich_turn(pub):
    """Thinking, text, parallel tools answered out of order, an event of our own, two rounds."""
    pub.thinking("Need the ")
    pub.thinking("weather.")
    pub.text("Checking ")
    pub.text("both 🌦\u2028\n")
    with pub.open_tool_call("a", "weather") as paris, pub.open_tool_call("b", "weather") as oslo:
        paris.write('{"city": ')
        oslo.write('{"city": "Oslo"}')
        paris.write('"Paris"}')
    pub.event("status", {"step": "searching"})
    pub.tool_result("b", {"temp_c": 4})
    pub.tool_result("a", "no station", is_error=True)
    pub.text("Oslo has 4 °C.")
    pub.usage(input_tokens=12, output_tokens=40)


def published(produce, **options):
    """Return the events of `produce(pub)`."""
    sink = InMemorySink()
    with Publisher(sink, **options) as pub:
        produce(pub)
    return sink.events


class Gated:
    """A producer that says "one", waits until it is opened, and says "two"."""

    def __init__(self):
        self.waiting = threading.Event()
        self._gate = threading.Event()
        self.outcome = Future()

    def __call__(self, pub):
        pub.text("one")
        self.waiting.set()
        self._gate.wait(60)
        try:
            pub.text("two")
        except Exception as error:
            self.outcome.set_result(error)
            raise
        self.outcome.set_result(None)

    def open(self):
        self._gate.set()


def gated(hub, **options):
    """Start a `Gated` turn, and return it with its producer once that waits."""
    producer = Gated()
    turn = hub.start(producer, **{"owner": 1, "stream_id": "s"} | options)
    assert producer.waiting.wait(30)
    return turn, producer


def error_of(turn):
    with pytest.raises(TurnFailed) as raised:
        turn.result(30)
    return raised.value.partial.error


class _Unreachable:
    write_interval = 0.01

    def __getattr__(self, name):
        return False if name == "is_empty" else unavailable


def unavailable(*_, **__):
    raise StoreUnavailable("down")


def cut_off(hub, patch):
    """Make the hub's process as good as dead to the store."""
    runtime = hub.runtime()
    for part in (runtime._replicator, runtime._keeper, runtime._debts):
        patch.setattr(part, "_store", _Unreachable())
