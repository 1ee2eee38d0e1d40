"""Seeded properties of the whole way from a publisher to a message."""

import json
import random
import sys
from contextlib import suppress

import pytest

from essessey_sync import (
    InMemorySink,
    ParsedStream,
    Publisher,
    TextStreamer,
    TurnCancelled,
    reassemble,
)
from essessey_sync.sse import SSESource, frame
from tests.support.waiting import in_thread, wait_until

PIECES = ["a", " word", "\n", "\r", '"', "\\", "\0", "é", "🙂", "\u2028", "null", "data: ", ""]


@pytest.fixture(autouse=True)
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def prose(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(8)))


def over_sse(events, rng):
    data, size = b"".join(map(frame, events)), rng.choice([13, 200, 16384])
    return reassemble(SSESource(data[at : at + size] for at in range(0, len(data), size)))


def assert_well_ordered(events):
    assert [event.id for event in events] == [f"e.{n + 1}" for n in range(len(events))]
    starts = [event.json()["index"] for event in events if event.event == "content_block_start"]
    assert starts == list(range(len(starts)))
    assert [event for event in events if event.event in ("message_stop", "error")] == events[-1:]


@pytest.mark.parametrize("seed", range(25))
def test_what_many_threads_publish_is_what_a_reader_gets(seed):
    rng, sink = random.Random(seed), InMemorySink()
    tools = {f"call_{n}": ({"q": prose(rng)}, prose(rng), rng.random() < 0.3) for n in range(6)}
    text, thinking = ([prose(rng) for _ in range(40)] for _ in range(2))

    def use_tool(id, input, result, is_error):
        with pub.open_tool_call(id, "f") as call:
            for char in json.dumps(input, ensure_ascii=False):
                call.write(char)
        pub.event("ran", id)
        pub.tool_result(id, result, is_error=is_error)
        pub.usage(output_tokens=1)

    with Publisher(sink, epoch="e") as pub:
        threads = [in_thread(use_tool, id, *tool) for id, tool in tools.items()]
        threads += [in_thread(list, map(pub.text, text))]
        threads += [in_thread(list, map(pub.thinking, thinking))]
        for thread in threads:
            thread.result(20)

    message = over_sse(sink.events, rng)
    assert_well_ordered(sink.events)
    assert (message.text, message.thinking) == ("".join(text), "".join(thinking))
    assert {e.call.id: (e.call.input, e.result, e.is_error) for e in message.executions} == tools
    assert sorted(event.data for event in message.events) == sorted(tools)
    assert (message.status, message.skipped, message.usage.output_tokens) == ("completed", 0, 6)
    assert message == pub.snapshot()
    assert message == ParsedStream.from_dict(json.loads(json.dumps(message.to_dict())))


@pytest.mark.parametrize("seed", range(10))
def test_a_cancel_at_any_moment_leaves_a_well_formed_turn(seed):
    rng, sink = random.Random(seed), InMemorySink()
    pub = Publisher(sink, epoch="e")

    def keep_publishing(name):
        with suppress(TurnCancelled), TextStreamer(pub) as streamer:
            for number in range(2000):
                streamer.write("a")
                pub.thinking("b")
                pub.tool_call(f"{name}{number}", "f", {"n": 1})
                pub.tool_result(f"{name}{number}", "r")

    threads = [in_thread(keep_publishing, name) for name in "xyz"]
    enough = rng.randrange(1, 300)
    wait_until(lambda: len(sink.events) >= enough, interval=0)
    pub.cancel()
    for thread in threads:
        thread.result(20)

    message = over_sse(sink.events, rng)
    assert_well_ordered(sink.events)
    assert (message.status, message.skipped, message.unfinished_blocks) == ("cancelled", 0, [])
    assert all(call.input == {"n": 1} for call in message.tool_calls)
    assert all(execution.result == "r" for execution in message.executions)
    assert message == pub.snapshot()
