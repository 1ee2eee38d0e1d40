import json
import threading
from types import SimpleNamespace

import pytest
from markupsafe import Markup

from essessey_sync import (
    ErrorInfo,
    MultiSink,
    ProtocolError,
    PublicError,
    Publisher,
    TurnCancelled,
    Usage,
    reassemble,
)
from tests.support.turns import published, rich_turn
from tests.support.waiting import in_thread, wait_until


def names(events):
    return [event.event for event in events]


def test_a_turn_is_spelled_as_the_specification_says():
    def produce(pub):
        pub.thinking("Hm.")
        pub.text("Hi.")
        pub.tool_call("c", "f", {"a": 1})
        pub.tool_result("c", "no", is_error=True)
        pub.event("status", [1])
        pub.usage(input_tokens=1, output_tokens=2, cache_read_input_tokens=3)

    def block(index, content_block, delta):
        return [
            {"type": "content_block_start", "index": index, "content_block": content_block},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]

    events = published(produce, stream_id=7, message_id="m", model="x")
    message = {"id": "m", "stream_id": "7", "type": "message", "role": "assistant", "content": []}
    message |= {"model": "x", "stop_reason": None, "stop_sequence": None}
    message["usage"] = {"input_tokens": 0, "output_tokens": 0}
    assert [event.json() for event in events] == [
        {"type": "message_start", "message": message},
        {"type": "ping"},
        *block(
            0,
            {"type": "thinking", "thinking": "", "signature": ""},
            {"type": "thinking_delta", "thinking": "Hm.", "text": "Hm."},
        ),
        *block(1, {"type": "text", "text": ""}, {"type": "text_delta", "text": "Hi."}),
        *block(
            2,
            {"type": "tool_use", "id": "c", "name": "f", "input": {}},
            {"type": "input_json_delta", "partial_json": '{"a":1}'},
        ),
        *block(
            3,
            {"type": "tool_result", "tool_use_id": "c", "is_error": True},
            {"type": "json_partial", "text": "no"},
        ),
        {"type": "status", "data": [1]},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn", "stop_sequence": None},
            "usage": {"input_tokens": 1, "output_tokens": 2, "cache_read_input_tokens": 3},
        },
        {"type": "message_stop"},
    ]
    assert names(events) == [event.json()["type"] for event in events]


def test_two_turns_of_one_stream_share_no_event_id():
    ids = [event.id for _ in range(2) for event in published(rich_turn, stream_id="s")]
    assert len(set(ids)) == len(ids)


def test_empty_chunks_open_no_block():
    events = published(lambda pub: (pub.text(""), pub.thinking(""), pub.text(None)))
    assert names(events) == ["message_start", "ping", "message_delta", "message_stop"]


def test_thinking_after_text_opens_a_new_block(pub):
    for write, chunk in (pub.thinking, "a"), (pub.text, "b"), (pub.thinking, "c"):
        write(chunk)
    message = pub.snapshot()
    assert [block["type"] for block in message.blocks] == ["thinking", "text", "thinking"]
    assert (message.unfinished_blocks, message.status) == ([2], "streaming")


@pytest.mark.parametrize("char", ["x", "\x01", "🙂", "\u2028"])
def test_large_content_goes_out_in_deltas_of_at_most_64_kib(char):
    content = char * 100_000
    events = published(
        lambda pub: (pub.thinking(content), pub.tool_call("c", "f"), pub.tool_result("c", content))
    )
    assert max(len(event.data) for event in events) <= 64 * 1024
    message = reassemble(events)
    assert message.thinking == message.executions[0].result == content


@pytest.mark.parametrize(
    ("chunks", "text"),
    [
        (["a\ud83d", "", "\ude42b"], "a🙂b"),
        (["\ud83d", "b"], "\ufffdb"),
        (["\ude42", "\ud83d"], "\ufffd\ufffd"),
        ([Markup("<b>"), "&"], "<b>&"),
    ],
)
def test_awkward_text_arrives_as_valid_plain_text(chunks, text):
    assert reassemble(published(lambda pub: list(map(pub.text, chunks)))).text == text


@pytest.mark.parametrize(
    ("misuse", "error", "cause"),
    [
        (lambda pub: pub.text(b"bytes"), TypeError, "bytes"),
        (lambda pub: pub.tool_result("nobody", 1), ProtocolError, "no tool call"),
        (lambda pub: pub.tool_result("c", 1), ProtocolError, "already has a result"),
        (lambda pub: pub.tool_call("c", "f"), ProtocolError, "already has a tool call"),
        (lambda pub: pub.tool_call(None, "f"), ProtocolError, "'id'"),
        (lambda pub: pub.tool_call("d", "f", object()), TypeError, "object"),
        (lambda pub: pub.open_block({}), ProtocolError, "'type'"),
        (lambda pub: pub.event("message_stop"), ProtocolError, "protocol"),
        (lambda pub: pub.event("open"), ProtocolError, "protocol"),
        (lambda pub: pub.event("a\nb"), ProtocolError, "printable"),
        (lambda pub: pub.finish("length"), ProtocolError, "max_tokens"),
    ],
)
def test_misuse_names_its_cause_and_publishes_nothing(pub, sink, misuse, error, cause):
    pub.tool_call("c", "f")
    pub.tool_result("c", 1)
    before = list(sink.events)
    with pytest.raises(error, match=cause):
        misuse(pub)
    assert sink.events == before


def test_a_closed_block_and_an_ended_turn_take_nothing_more(pub, sink):
    with pub.open_tool_call("c", "f") as call:
        pass
    with pytest.raises(ProtocolError, match="closed"):
        call.write("{}")
    pub.text("a")
    pub.finish()
    with pytest.raises(ProtocolError, match="ended"):
        pub.text("b")
    pub.finish("max_tokens")
    pub.cancel()
    assert names(sink.events).count("message_stop") == 1 and not pub.cancelled


def test_signatures_citations_and_unknown_blocks_are_kept():
    def produce(pub):
        with pub.open_block({"type": "thinking"}) as block:
            block.delta({"type": "thinking_delta", "thinking": "Hm."})
            block.delta({"type": "signature_delta", "signature": "sig"})
        with pub.open_block({"type": "text"}) as block:
            block.delta({"type": "citations_delta", "citation": {"url": "u"}})
            block.write("Cited.")
        with pub.open_block({"type": "summary", "content": "a"}) as block:
            block.delta({"type": "summary_delta", "content": "b"})
            with pytest.raises(ProtocolError, match="delta"):
                block.write("c")

    assert reassemble(published(produce)).blocks == [
        {"type": "thinking", "thinking": "Hm.", "signature": "sig"},
        {"type": "text", "text": "Cited.", "citations": [{"url": "u"}]},
        {"type": "summary", "content": "ab"},
    ]


def test_usage_adds_up_even_if_it_comes_before_any_content(pub, sink):
    pub.usage(input_tokens=1, output_tokens=2)
    pub.text("a")
    pub.usage(input_tokens=10, output_tokens=None, cache_creation_input_tokens=5)
    pub.finish()
    assert reassemble(sink.events).usage == Usage(11, 2, 0, 5)


@pytest.mark.parametrize(
    ("steps", "stop_reason", "runnable"),
    [
        ("text", "end_turn", []),
        ("call", "tool_use", ["c"]),
        ("call result text", "end_turn", []),
        ("call /max_tokens", "max_tokens", []),
        ("call /tool_use", "tool_use", ["c"]),
        ("call /tool_use result text", "end_turn", []),
        ("call /max_tokens other /tool_use", "tool_use", ["d"]),
        ("call /error other /tool_use", "tool_use", ["d"]),
        ("call /error", None, []),
    ],
)
def test_the_ending_and_the_runnable_calls_follow_the_rounds(
    pub, sink, steps, stop_reason, runnable
):
    actions = {
        "text": lambda: pub.text("a"),
        "call": lambda: pub.tool_call("c", "f"),
        "other": lambda: pub.tool_call("d", "f"),
        "result": lambda: pub.tool_result("c", 1),
    }
    for step in steps.split():
        pub.end_round(step[1:]) if step.startswith("/") else actions[step]()
    pub.finish()
    message = reassemble(sink.events)
    assert message == pub.snapshot()
    assert message.status == ("completed" if stop_reason else "failed")
    assert message.stop_reason == stop_reason
    assert [call.id for call in message.runnable_tool_calls] == runnable


def test_an_exception_ends_the_turn_and_its_text_goes_only_to_the_log(pub, sink, caplog):
    with pytest.raises(KeyError), pub:
        pub.text("Half")
        pub.usage(output_tokens=3)
        raise KeyError("password")
    message = reassemble(sink.events)
    assert (message.status, message.text, message.usage) == ("failed", "Half", Usage(0, 3))
    assert not any(b"password" in event.data for event in sink.events)
    assert "password" in caplog.text


def test_a_public_error_shows_its_text(pub, sink):
    with pytest.raises(PublicError), pub:
        raise PublicError("Out of credit.")
    assert reassemble(sink.events).error == ErrorInfo("application_error", "Out of credit.")


def test_a_broken_sink_beside_a_good_one_is_logged_once_and_costs_nothing(sink, caplog):
    with Publisher(MultiSink(SimpleNamespace(emit=lambda event: 1 / 0), sink)) as pub:
        rich_turn(pub)
    assert reassemble(sink.events).status == "completed"
    assert len(caplog.records) == 1


def test_a_turn_that_lost_an_event_fails_even_if_the_producer_goes_on(sink):
    def emit(event):
        if b"lost" in event.data:
            raise OSError
        sink.emit(event)

    with Publisher(SimpleNamespace(emit=emit), epoch="e") as pub:
        with pytest.raises(OSError):
            pub.text("lost")
        pub.text("more")
    assert reassemble(sink.events).status == "failed"
    assert [event.id for event in sink.events] == [f"e.{n + 1}" for n in range(len(sink.events))]


def test_a_cancel_closes_open_blocks_and_stops_the_producer(pub, sink):
    call = pub.open_tool_call("c", "f")
    pub.text("Half")
    pub.cancel()
    pub.cancel()
    message = reassemble(sink.events)
    assert message.status == message.stop_reason == "cancelled"
    assert message.unfinished_blocks == message.runnable_tool_calls == []
    assert pub.cancelled and names(sink.events).count("message_stop") == 1
    for action in pub.raise_if_cancelled, lambda: pub.text(""), lambda: call.write("{"):
        with pytest.raises(TurnCancelled):
            action()


def test_a_call_that_is_stopped_before_its_arguments_does_not_read_as_one_with_none(pub, sink):
    pub.open_tool_call("a", "delete_files")
    pub.cancel()
    assert [call.input for call in reassemble(sink.events).tool_calls] == [None]


def test_a_cancels_error_stands_even_if_the_producer_reaches_the_ending_first(pub, sink):
    woken = threading.Event()

    def wake_and_wait():
        if not woken.is_set():
            woken.set()
            producer.exception(20)

    def produce():
        with pub:
            woken.wait(20)
            pub.text("more")

    producer = in_thread(produce)
    wait_until(lambda: sink.events)
    with pub.on_cancel(wake_and_wait):
        pub.cancel(ErrorInfo("timeout", "Too slow."))
    assert reassemble(sink.events).error == ErrorInfo("timeout", "Too slow.")


@pytest.mark.parametrize("interrupted", [b'"tool_use"', b'"tool_result"'])
def test_a_cancel_cannot_leave_a_whole_call_or_result_empty(sink, interrupted):
    cancels = []

    def emit(event):
        sink.emit(event)
        if interrupted in event.data:
            cancels.append(in_thread(pub.cancel))
            wait_until(lambda: pub.cancelled)

    pub = Publisher(SimpleNamespace(emit=emit))
    with pytest.raises(TurnCancelled):
        pub.tool_call("c", "f", {"a": 1})
        pub.tool_result("c", "found")
        pub.text("more")
    cancels[0].result(20)
    message = reassemble(sink.events)
    assert json.loads(message.tool_calls[0].arguments) == {"a": 1}
    assert [execution.result for execution in message.executions] in ([], ["found"])
