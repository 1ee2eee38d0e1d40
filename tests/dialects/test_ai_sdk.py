"""The translation itself, and how a view serves it."""

import json

import pytest
from flask import Flask

from essessey_sync import Event, UnsupportedFormat, reassemble, spawn
from essessey_sync.dialects import to_ui_message
from essessey_sync.flask import FlaskHub, sse_response
from essessey_sync.message.deltas import merge_deltas
from essessey_sync.sse import SSESource
from tests.support.dialects import translate
from tests.support.turns import published, rich_turn


def chunks(events):
    return [out.json() for out in translate(events, "ai-sdk") if out.data != b"[DONE]"]


def of(kind, events):
    return [chunk for chunk in chunks(events) if chunk["type"].startswith(kind)]


def test_each_fragment_of_a_tool_input_is_sent_as_it_comes():
    deltas = of("tool-input-delta", published(rich_turn))
    assert [(delta["toolCallId"], delta["inputTextDelta"]) for delta in deltas] == [
        ("a", '{"city": '),
        ("b", '{"city": "Oslo"}'),
        ("a", '"Paris"}'),
    ]


def test_a_cancelled_turn_aborts_and_never_finishes():
    def produce(pub):
        pub.text("Half")
        pub.cancel()

    *_, metadata, last = chunks(published(produce))
    assert (metadata["messageMetadata"]["status"], last) == ("cancelled", {"type": "abort"})


def test_a_call_that_lost_a_fragment_is_an_error_even_if_the_rest_parses():
    def produce(pub):
        with pub.open_tool_call("a", "remove") as call:
            call.write("{}")
            call.delta({"type": "lost_delta"})

    assert of("tool-", published(produce))[-1]["type"] == "tool-input-error"


@pytest.mark.parametrize(
    ("result", "output"), [("42", "42"), ("[not JSON", "[not JSON"), ([1], [1]), ("", "")]
)
def test_a_result_is_a_value_only_if_it_is_a_json_object_or_array(result, output):
    def produce(pub):
        pub.tool_call("a", "tool")
        pub.tool_result("a", result)

    assert of("tool-output", published(produce))[0]["output"] == output


def test_a_providers_own_tool_is_marked_so_that_the_page_does_not_run_it():
    def produce(pub):
        pub.open_block({"type": "server_tool_use", "id": "s", "name": "web_search"}).close()
        failure = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
        result = {"type": "web_search_tool_result", "tool_use_id": "s", "content": failure}
        pub.open_block(result).close()

    sent = of("tool-", published(produce))
    assert [chunk["providerExecuted"] for chunk in sent] == [True] * 3
    assert "unavailable" in sent[-1]["errorText"]


def test_each_cited_page_or_document_is_a_source_once():
    page = {"url": "https://example.org/", "title": "Page"}

    def produce(pub):
        with pub.open_block({"type": "text"}) as text:
            for citation in page, page, {"url": "javascript:0"}, {"document_title": "facts.txt"}:
                text.delta({"type": "citations_delta", "citation": citation})

    sources = of("source-", published(produce))
    assert [(source["type"], source["title"]) for source in sources] == [
        ("source-url", "Page"),
        ("source-document", "facts.txt"),
    ]


def test_a_source_that_begins_at_any_event_starts_each_part_and_ends_in_an_error():
    events = published(rich_turn)
    for first in range(1, len(events)):
        sent, started = chunks(events[first:]), set()
        for chunk in sent:
            part = chunk.get("id") or chunk.get("toolCallId")
            if chunk["type"].endswith("-start"):
                started.add(part)
            assert part is None or part in started
        assert sent[-1] == {"type": "error", "errorText": "The answer was cut off."}


def test_a_malformed_event_is_passed_over():
    events = published(lambda pub: pub.text("Hi"))
    assert chunks([*events[:3], Event("content_block_delta", b"{"), *events[3:]]) == chunks(events)


def test_a_turn_that_is_saved_in_mid_answer_says_so():
    message = to_ui_message(reassemble(published(rich_turn)[:5]))
    assert message["metadata"]["status"] == "truncated"
    assert message["parts"][1]["text"] == "Need the weather."


def test_converting_something_else_says_what_to_pass():
    with pytest.raises(TypeError, match="ParsedStream"):
        to_ui_message("{}")


@pytest.fixture
def app():
    return Flask(__name__)


def test_the_response_has_the_header_and_the_end_marker_and_only_data_lines(app):
    with app.test_request_context():
        response = sse_response(spawn(rich_turn), dialect="ai-sdk")
    lines = [line for line in response.get_data().splitlines() if line[:1] not in b":"]
    assert response.headers["x-vercel-ai-ui-message-stream"] == "v1"
    assert all(line.startswith(b"data: ") for line in lines)
    assert lines[-1] == b"data: [DONE]"


def test_a_reader_gets_the_whole_turn_whatever_resume_point_it_sends(app):
    hub = FlaskHub(app, eager=True)
    events = list(hub.start(rich_turn, stream_id="c", owner=1).events())
    with app.test_request_context(headers={"Last-Event-ID": events[5].id}):
        response = sse_response(hub.get("c", owner=1), dialect="ai-sdk")
    assert not response.response.source.resumable
    *sent, _ = SSESource(response.get_data())
    assert [json.loads(event.data) for event in sent] == chunks(merge_deltas(events))


def test_an_unknown_dialect_is_an_error_that_lists_the_known_ones(app):
    with app.test_request_context(), pytest.raises(UnsupportedFormat, match="'ai-sdk'"):
        sse_response([], dialect="vercel")
