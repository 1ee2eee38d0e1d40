import json
import time

import pytest

from essessey_sync import (
    Event,
    InMemorySink,
    ParsedStream,
    ProtocolError,
    Publisher,
    UnsupportedFormat,
    reassemble,
)
from essessey_sync.core.jsontext import MAX_DEPTH
from essessey_sync.dialects import to_ui_message
from tests.message import events as wire
from tests.support.dialects import translate
from tests.support.turns import published


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"a": value}
    return value


def nested_text(depth):
    return '{"a":' * (depth - 1) + "{}" + "}" * (depth - 1)


ENTRANCES = {
    "input": lambda pub, depth: pub.tool_call("b", "f", nested(depth)),
    "result": lambda pub, depth: pub.tool_result("a", nested(depth)),
    "event": lambda pub, depth: pub.event("note", nested(depth)),
    "block": lambda pub, depth: pub.open_block({"type": "x", "v": nested(depth - 1)}),
    "delta": lambda pub, depth: pub.open_block({"type": "x"}).delta(
        {"type": "y", "v": nested(depth - 1)}
    ),
}


@pytest.mark.parametrize("enter", ENTRANCES.values(), ids=ENTRANCES)
def test_a_value_is_published_up_to_the_limit_and_refused_past_it(enter):
    def produce(pub):
        pub.tool_call("a", "f")
        for depth in MAX_DEPTH + 1, 900, 50_000:
            with pytest.raises(ProtocolError, match="more than 64 levels"):
                enter(pub, depth)
        enter(pub, MAX_DEPTH)

    message = reassemble(published(produce))
    assert (message.status, message.skipped) == ("completed", 0)
    assert ParsedStream.from_dict(json.loads(json.dumps(message.to_dict()))) == message


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 960, 50_000])
def test_text_that_nests_too_deeply_stays_text_and_its_call_is_not_run(depth):
    def produce(pub):
        pub.tool_call("a", "f", nested_text(depth))
        pub.tool_call("b", "f", nested_text(MAX_DEPTH))
        pub.tool_call("c", "f")
        pub.tool_result("c", nested_text(depth))

    events = published(produce)
    message = reassemble(events)
    assert (message.tool_calls[0].input, message.tool_calls[0].arguments) == (
        None,
        nested_text(depth),
    )
    assert [call.id for call in message.runnable_tool_calls] == ["b"]
    assert to_ui_message(message.to_dict())["parts"][-1]["output"] == nested_text(depth)
    assert translate(events, "ai-sdk")[-1].data == b"[DONE]"


def test_brackets_in_strings_and_side_by_side_are_not_depth():
    input = {"text": "[{" * 500, "rows": [[]] * 500}
    message = reassemble(published(lambda pub: pub.tool_call("a", "f", input)))
    assert message.runnable_tool_calls[0].input == input


@pytest.mark.parametrize(
    "deep",
    [
        wire.event("note", data=nested(100)),
        wire.block(1, "x", value=nested(100)),
        wire.delta(0, "citations_delta", citation=nested(100)),
        Event("note", nested_text(50_000).encode()),
    ],
    ids=["event", "block", "delta", "past the stack"],
)
def test_a_reader_skips_an_event_that_nests_too_deeply(deep):
    message = reassemble([*wire.HELLO, deep, wire.stop(0), *wire.ending()])
    assert (message.blocks, message.events) == ([{"type": "text", "text": "Hello"}], [])
    assert (message.status, message.skipped) == ("completed", 1)


def test_a_saved_message_opens_well_past_the_limit_and_is_refused_before_it_can_do_harm():
    def saved(depth):
        return {"version": 1, "events": [{"name": "note", "data": nested(depth)}]}

    assert ParsedStream.from_dict(saved(200)).events[0].data == nested(200)
    with pytest.raises(UnsupportedFormat, match="more than 256 levels"):
        ParsedStream.from_dict(saved(500))


def test_a_call_whose_id_was_mended_is_answered_by_either_spelling():
    pub = Publisher(InMemorySink())
    pub.tool_call("a\ud800", "f")
    pub.tool_call("b\ud800", "f")
    assert pub.has_tool_call("a\ud800")
    pub.tool_result("a\ud800", "one")
    pub.tool_result(pub.snapshot().tool_calls[1].id, "two")
    assert [done.result for done in pub.snapshot().executions] == ["one", "two"]


@pytest.mark.parametrize(
    "step",
    [
        lambda n: [wire.call(n, f"c{n}"), Event("content_block_delta", b"{")],
        lambda n: [wire.delta(0, "field_delta", **{f"field{n}": 1})],
        lambda n: [wire.event("progress", data=1, key=str(n))],
        lambda n: [wire.block(n, "text"), wire.event("content_block_retract", indexes=[n])],
    ],
    ids=["open calls and bad frames", "new fields", "keys", "retractions"],
)
def test_reading_takes_linear_time(step):
    def cost(count):
        events = [*wire.HELLO, *(event for n in range(1, count) for event in step(n))]
        costs = []
        for _ in range(3):
            began = time.thread_time()
            reassemble(events)
            costs.append(time.thread_time() - began)
        return min(costs)

    assert cost(10_000) < 100 * cost(400)  # Linear is 25 times, and quadratic 625.
