import anthropic
import pytest

from essessey_sync import (
    AppEvent,
    CustomEvent,
    ParsedStream,
    ProtocolError,
    RetractEvent,
    Stream,
    TextDeltaEvent,
    reassemble,
    stream_events,
)
from tests.message import events as wire
from tests.message.random_turns import random_turn, retried
from tests.sse.wires import scripted, streamed
from tests.support.turns import published


@pytest.fixture
def finished(pub, sink):
    def finished():
        pub.finish()
        message = reassemble(sink.events)
        assert message == pub.snapshot()
        assert message.skipped == 0
        return message

    return finished


def answer(pub, text, ending="end_turn", call=None):
    pub.begin_round()
    pub.text(text)
    if call:
        pub.tool_call(call, "refund", {"for": text})
    pub.usage(output_tokens=5)
    pub.end_round(ending)


def test_a_retry_replaces_the_failed_round_and_keeps_its_usage(pub, finished):
    answer(pub, "The dose is 5", "error")
    answer(pub, "The dose is 50 mg.")
    message = finished()
    assert message.blocks == [{"type": "text", "text": "The dose is 50 mg."}]
    assert (message.status, message.usage.output_tokens) == ("completed", 10)
    assert message.round_starts == message.unfinished_blocks == message.events == []


def test_the_producers_own_text_retracts_nothing(pub, finished):
    answer(pub, "The dose is 5", "error")
    pub.text(" (cut off)")
    assert finished().text == "The dose is 5 (cut off)"


def test_the_producers_own_text_is_not_retracted(pub, finished):
    pub.text("Looking. ")
    answer(pub, "Wrong.", "error")
    pub.text("Again. ")
    answer(pub, "Right.")
    assert finished().text == "Looking. Again. Right."


def test_a_retracted_calls_id_can_be_used_again(pub, finished):
    answer(pub, "a", "error", call="c1")
    answer(pub, "b", "tool_use", call="c1")
    message = finished()
    assert message.tool_calls == message.runnable_tool_calls
    assert [call.input for call in message.tool_calls] == [{"for": "b"}]


@pytest.mark.parametrize("ending", [None, "end_turn", "tool_use", "max_tokens", "error"])
def test_retract_round_takes_the_newest_round_however_it_stands(pub, finished, ending):
    answer(pub, "One. ", "tool_use", call="c1")
    pub.tool_result("c1", "done")
    pub.text("Two. ")
    call = pub.open_tool_call("c2", "refund")
    if ending:
        pub.end_round(ending)
    pub.retract_round()
    pub.retract_round()
    with pytest.raises(ProtocolError, match="closed"):
        call.write("{}")
    with pytest.raises(ProtocolError, match="no tool call"):
        pub.tool_result("c2", "done")
    pub.text("Three.")
    message = finished()
    assert (message.text, message.stop_reason) == ("One. Three.", "end_turn")
    assert [len(round) for round in message.rounds] == [3, 1]


def test_a_round_whose_tool_has_run_is_never_retracted(pub, finished):
    answer(pub, "Refunding.", "tool_use", call="c1")
    pub.tool_result("c1", "done")
    pub.retract_round()
    assert [block["type"] for block in finished().blocks] == ["text", "tool_use", "tool_result"]


def test_a_failure_with_no_block_spares_the_round_before(pub):
    answer(pub, "One.", "tool_use", call="c1")
    answer(pub, "", "error")
    pub.retract_round()
    message = pub.snapshot()
    assert (message.text, len(message.runnable_tool_calls)) == ("One.", 1)


def test_a_failed_round_that_nothing_replaces_still_fails_the_turn(pub, finished):
    answer(pub, "The dose is 5", "error")
    pub.retract_round()
    message = finished()
    assert (message.status, message.error.type, message.blocks) == ("failed", "upstream_error", [])


def test_a_round_that_names_its_blocks_spares_those_of_a_round_beside_it(pub, finished):
    failing, sound = pub.open_block({"type": "text"}), pub.open_block({"type": "text"})
    failing.write("Wrong. ")
    pub.end_round("error", indexes=[failing.index])
    pub.begin_round()
    sound.write("Right.")
    assert finished().text == "Right."


def test_a_stream_says_which_blocks_left_and_keeps_each_moments_partial():
    events = list(Stream.from_source(published(retried)))
    (retraction,) = (event for event in events if isinstance(event, RetractEvent))
    assert (retraction.indexes, retraction.partial.blocks) == ((0, 1, 2), [])
    texts = [event.partial.text for event in events if isinstance(event, TextDeltaEvent)]
    assert texts == ["The dose is 5", "The dose is 50 mg."]
    assert [event for event in events if isinstance(event, CustomEvent)] == [
        CustomEvent("progress", "first try", "dose"),
        CustomEvent("progress", "second try", "dose"),
    ]


def test_a_keyed_event_replaces_only_the_one_of_its_name_and_key_and_keeps_its_place(pub, finished):
    for name, data, key in [("a", 1, 7), ("a", 2, None), ("b", 3, 7), ("a", 4, 8), ("a", 5, "7")]:
        pub.event(name, data, key)
    pub.event("a", 6)
    kept = [("a", 5, "7"), ("a", 2), ("b", 3, "7"), ("a", 4, "8"), ("a", 6)]
    assert finished().events == [AppEvent(*fields) for fields in kept]


@pytest.mark.parametrize("seed", range(60))
def test_every_view_of_any_turn_agrees(seed):
    events = published(random_turn(seed))
    message = reassemble(events)
    assert (message.status, message.skipped, message.unfinished_blocks) == ("completed", 0, [])
    assert Stream.from_source(events).result() == message
    assert ParsedStream.from_dict(message.to_dict()) == message
    results = [event for event in events if b'"type":"tool_result"' in event.data]
    assert len(message.executions) == len(results)  # A tool that ran is never forgotten.
    characters = []
    for event in stream_events(events):
        if event.type == "retract":
            characters = list(event.partial.text)
        elif event.type == "text_delta":
            characters += event.text
    assert "".join(characters) == message.text


def test_a_retracted_block_takes_no_more_events_and_an_unknown_index_is_passed_over():
    retraction = wire.event("content_block_retract", indexes=[0, 0, 9])
    late = wire.text(0, "late"), wire.stop(0), wire.block(0, "text", text="again")
    message = reassemble([*wire.HELLO, retraction, *late, *wire.ending()])
    assert (message.blocks, message.skipped) == ([], 3)


def test_the_anthropic_sdk_reads_past_a_retraction():
    with scripted(streamed(published(retried))) as server:
        client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        with client, client.messages.stream(model="m", max_tokens=1, messages=[]) as stream:
            message = stream.get_final_message()
    *_, text, call = message.content
    assert (text.text, call.input) == ("The dose is 50 mg.", {"mg": 50})
    assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", 12)
