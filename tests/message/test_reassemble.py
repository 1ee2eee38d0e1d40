import json
import random

import pytest

from essessey_sync import (
    AppEvent,
    ErrorInfo,
    Event,
    EventQueue,
    SlowConsumer,
    ToolCall,
    Usage,
    pipe,
    reassemble,
)
from essessey_sync.sse import SSESource
from tests.message.events import (
    HELLO,
    arguments,
    block,
    call,
    delta,
    ending,
    error,
    event,
    failing_after,
    start,
    stop,
    text,
)
from tests.support.corpus import expected, provider_cases
from tests.support.turns import published, rich_turn

RICH = published(rich_turn, stream_id="s", message_id="m", model="x")


def test_a_turn_with_parallel_tools_is_put_back_together():
    message = reassemble(RICH)
    assert (message.stream_id, message.message_id, message.model) == ("s", "m", "x")
    assert (message.status, message.stop_reason, message.error) == ("completed", "end_turn", None)
    assert message.thinking == "Need the weather."
    assert message.text == "Checking both 🌦\u2028\nOslo has 4 °C."
    assert message.usage == Usage(12, 40)
    assert message.events == [AppEvent("status", {"step": "searching"})]
    assert message.tool_calls[0] == ToolCall("a", "weather", '{"city": "Paris"}', {"city": "Paris"})
    assert [(e.call.id, e.result, e.is_error) for e in message.executions] == [
        ("a", "no station", True),
        ("b", '{"temp_c":4}', False),
    ]
    kinds = [item.kind for item in message.timeline]
    assert kinds == ["thinking", "text", "execution", "execution", "text"]
    assert [len(blocks) for blocks in message.rounds] == [6, 1]


def test_the_go_librarys_spelling_is_read():
    message = reassemble(
        [
            start(stream_id="s", content=[], usage={"input_tokens": 0, "output_tokens": 0}),
            *(block(0, "thinking"), delta(0, "thinking_delta", text="Hm."), stop(0)),
            *(block(1, "text"), text(1, "Hi."), stop(1)),
            *(call(2, "c"), arguments(2, '{"a":1}'), stop(2), call(3, "d", input=None), stop(3)),
            *(block(4, "tool_result", tool_use_id="c"), delta(4, "json_partial", text="1")),
            *(stop(4), block(5, "tool_result", tool_use_id="d", content="2"), stop(5)),
            *ending("tool_use", output_tokens=42),
        ]
    )
    assert (message.thinking, message.text, message.usage) == ("Hm.", "Hi.", Usage(0, 42))
    assert [(e.call.input, e.result) for e in message.executions] == [({"a": 1}, "1"), ({}, "2")]
    assert (message.status, message.skipped) == ("completed", 0)


@pytest.mark.parametrize("case", provider_cases("anthropic"))
def test_anthropics_own_stream_is_read_as_it_is(case):
    message, want = reassemble(SSESource(case.read_bytes())), expected(case)
    assert (message.text, message.thinking) == (want["text"], want["thinking"])
    calls = [{"id": c.id, "name": c.name, "input": c.input} for c in message.runnable_tool_calls]
    assert calls == want["tool_calls"]
    assert (message.stop_reason, message.skipped) == (want["provider_stop"], 0)
    usage = message.usage
    spent = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    assert {"input": spent, "output": usage.output_tokens} == want["total_usage"]


def test_blocks_that_come_whole_in_the_start_are_kept():
    content = [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]
    message = reassemble([start(content=content, stop_reason="tool_use"), event("message_stop")])
    assert [call.input for call in message.runnable_tool_calls] == [{"a": 1}]


def test_events_that_lost_their_names_are_known_by_their_payloads():
    assert reassemble(Event("message", e.data) for e in RICH if e.event != "status").blocks == (
        reassemble(RICH).blocks
    )


def test_usage_is_none_when_nothing_was_counted():
    assert reassemble([*HELLO, *ending(output_tokens=0)]).usage is None


def test_reading_stops_at_the_terminal_event():
    events = iter([*RICH, "the next turn"])
    assert reassemble(events).status == "completed"
    assert next(events) == "the next turn"


def test_a_turn_cut_at_either_end_is_truncated_and_runs_no_tool():
    events = published(lambda pub: (pub.text("a"), pub.tool_call("c", "f")))
    assert reassemble(events).runnable_tool_calls
    for cut in range(1, len(events)):
        for part in events[:cut], events[cut:]:
            message = reassemble(part)
            assert (message.status, message.runnable_tool_calls) == ("truncated", [])


def test_a_reader_that_joins_in_mid_block_keeps_the_text_that_follows():
    assert reassemble([text(3, "rest"), stop(3), *ending()]).text == "rest"


def test_another_turn_is_never_spliced_onto_a_cut_off_one():
    message = reassemble([*HELLO, start("other"), block(0, "text"), text(0, "Bye"), *ending()])
    assert (message.status, message.text) == ("truncated", "Hello")


@pytest.mark.parametrize(
    ("last", "info"),
    [
        (error(), ErrorInfo("overloaded_error", "Overloaded")),
        (event("error", error="Oops"), ErrorInfo("error", "Oops")),
        (Event("error", b"<html>"), ErrorInfo("error", "")),
    ],
)
def test_any_error_event_fails_the_turn_and_keeps_what_arrived(last, info):
    message = reassemble([*HELLO, last])
    assert (message.status, message.error, message.text) == ("failed", info, "Hello")


def test_a_failing_source_truncates_the_turn_and_says_why():
    message = reassemble(failing_after(HELLO))
    assert (message.status, message.text) == ("truncated", "Hello")
    assert "reset by peer" in message.error.message
    queue = EventQueue()
    pipe(HELLO, queue)
    queue.close(SlowConsumer("Behind."))
    assert reassemble(queue).error == ErrorInfo("slow_consumer", "Behind.")


@pytest.mark.parametrize(
    "bad",
    [
        Event("content_block_delta", b'{"secret'),
        Event("content_block_delta", b'{"index":0,"delta":{"type":"text_delta","text":"\xff"}}'),
        Event("content_block_start", b"[]"),
        Event("status", b"secret"),
        Event("status", b"[" * 100_000),
        text(0, ["secret"]),
        text(9, "secret"),
        delta(0, "text_delta"),
        arguments(0, "secret"),
        block(0, "text", text="secret"),
        block(1, "tool_use", name="secret"),
        stop(9),
        start(),
    ],
    ids=lambda bad: bad.event,
)
def test_a_bad_event_is_counted_and_logged_without_its_content(bad, caplog):
    message = reassemble([*HELLO, bad, text(0, "!"), stop(0), *ending()])
    assert (message.status, message.text, message.skipped) == ("completed", "Hello!", 1)
    assert "Skipped" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize(
    "events",
    [
        [arguments(0, '{"a": '), stop(0)],
        [arguments(0, "[1]"), stop(0)],
        [arguments(0, "{}")],
        [arguments(0, '{"a": 1'), Event("content_block_delta", b"?"), arguments(0, "}"), stop(0)],
        [Event("content_block_delta", b"?"), stop(0)],
        [stop(0), arguments(0, '{"a": 1}')],
        [arguments(0, '{"a": 1}'), delta(0, "lost_delta"), stop(0)],
    ],
    ids=["cut", "not an object", "never stopped", "a hole", "only a hole", "late", "lost upstream"],
)
def test_a_call_that_may_not_be_what_the_model_meant_is_not_runnable(events):
    message = reassemble([start(), call(0), *events, *ending("tool_use")])
    assert len(message.tool_calls) == 1 and message.runnable_tool_calls == []


def test_bad_arguments_keep_their_text_and_have_no_value():
    message = reassemble([start(), call(0), arguments(0, '{"a": '), stop(0), *ending()])
    assert message.tool_calls == [ToolCall("c", "f", '{"a": ', None)]


def test_a_long_tool_input_in_small_fragments_is_read_whole():
    fragments = [arguments(0, '{"a":"'), *[arguments(0, "x" * 10)] * 100_000, arguments(0, '"}')]
    message = reassemble([start(), call(0), *fragments, stop(0), *ending("tool_use")])
    assert message.runnable_tool_calls[0].input == {"a": "x" * 1_000_000}


@pytest.mark.parametrize("seed", range(10))
def test_no_payload_of_the_wrong_shape_breaks_a_reader(seed):
    rng = random.Random(seed)

    def damaged(value):
        if rng.random() < 0.04:
            return rng.choice([None, 0, -1, True, "", "text", "tool_use", [], [1], {}, {"a": 1}])
        if isinstance(value, dict):
            return {key: damaged(item) for key, item in value.items() if rng.random() > 0.02}
        return value

    for _ in range(50):
        message = reassemble(Event(e.event, json.dumps(damaged(e.json())).encode()) for e in RICH)
        assert message.error is None or message.error.type != "source_error"
        assert type(message).from_dict(message.to_dict()) == message


def test_bytes_in_place_of_events_are_refused_with_advice():
    with pytest.raises(TypeError, match="SSESource"):
        reassemble([b"data: {}\n\n"])
