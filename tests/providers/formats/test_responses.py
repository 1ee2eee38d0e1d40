import json

import pytest

from tests.providers.hosts import DONE, GARBAGE, Trip, completed, trip
from tests.providers.hosts import response_event as event

A = '{"n": 1}'


def function(name="f", arguments="", **fields):
    call = {"type": "function_call", "call_id": f"call_{name}", "name": name}
    return {**call, "arguments": arguments, **fields}


def added(item, index=0):
    return event("output_item.added", item=item, output_index=index)


def done(item, index=0):
    return event("output_item.done", item=item, output_index=index)


def fragment(text, index=0, **fields):
    return event("function_call_arguments.delta", delta=text, output_index=index, **fields)


def said(text):
    return {"type": "message", "content": [{"type": "output_text", "text": text}]}


CALLS = {
    "ids that change": [
        added(function(id="1")),
        fragment(A[:3], item_id="2"),
        fragment(A[3:], item_id="3"),
        done(function(arguments=A, id="4")),
    ],
    "no deltas": [added(function()), done(function(arguments=A))],
    "only its end": [done(function(arguments=A))],
    "only the arguments' end": [
        added(function()),
        event("function_call_arguments.done", arguments=A, output_index=0),
    ],
    "deltas that stop short": [added(function()), fragment(A[:3]), done(function(arguments=A))],
    "a skipped last delta": [added(function()), fragment("{"), GARBAGE, done(function("f", A))],
    "a skipped start": [GARBAGE, fragment(A), done(function(arguments=A))],
    "an end sent twice": [done(function(arguments=A, id="1")), done(function("f", A, id="2"))],
    "other spacing at the end": [added(function()), fragment(A), done(function("f", '{"n":1}'))],
}


@pytest.mark.parametrize("output", [[], [function(arguments=A)]], ids=["empty", "repeated"])
@pytest.mark.parametrize("frames", CALLS.values(), ids=CALLS)
def test_a_call_arrives_once_and_whole(frames, output):
    got = trip(*frames, completed(output=output))
    assert (got.calls, got.runnable) == ([("f", {"n": 1})], ["f"])
    assert got.turn.tool_calls[0].id == "call_f"


def test_calls_that_share_an_index_are_told_apart_by_id():
    starts = added(function("f", id="1")), added(function("g", id="2"))
    got = trip(*starts, fragment(A, item_id="1"), fragment("{}", item_id="2"), completed())
    assert got.calls == [("f", {"n": 1}), ("g", {})]


def test_deltas_that_disagree_with_the_final_arguments_are_not_run():
    got = trip(added(function()), fragment(A), done(function("f", '{"n": 12}')), completed())
    assert got.runnable == []


def test_what_appears_only_in_the_final_output_is_published():
    output = [said("Hi"), function("f", A), function("g", A)]
    got = trip(done(function("g", A), 2), completed(output=output))
    assert (got.turn.text, got.runnable) == ("Hi", ["g", "f"])


@pytest.mark.parametrize("kind", ["reasoning_summary_text", "reasoning_text"])
def test_reasoning_is_read_as_summaries_or_as_text(kind):
    item = {"type": "reasoning", "summary": [{"text": "One"}, {"text": "Two"}]}
    got = trip(
        event(f"{kind}.delta", delta="One"),
        event(f"{kind}.done", text="One"),
        event(f"{kind}.done", text="Two"),
        done(item),
        completed(output=[item]),
    )
    assert got.turn.thinking == "OneTwo"


def test_event_names_are_not_needed_and_keep_alives_are_passed_over():
    events = [{"type": "keepalive"}, done(said("Hi")), {"type": "keepalive"}, completed()]
    got = Trip(f"data: {json.dumps(each)}\n\n".encode() for each in events)
    assert (got.turn.text, got.round.skipped) == ("Hi", 0)


@pytest.mark.parametrize(
    ("ending", "stop_reason"),
    [
        (event("incomplete", response={"status": "incomplete"}), "max_tokens"),
        (completed(incomplete_details={"reason": "content_filter"}), "refusal"),
        (event("failed", response={"status": "failed"}), None),
        (DONE, None),
    ],
)
def test_only_a_completed_response_offers_its_calls(ending, stop_reason):
    got = trip(done(function(arguments=A)), ending)
    assert (got.turn.stop_reason, got.runnable) == (stop_reason, [])


def test_a_custom_tools_text_is_its_input_argument():
    item = {"type": "custom_tool_call", "call_id": "c", "name": "sql"}
    got = trip(added(item), done(item | {"input": "SELECT 1"}), completed())
    assert (got.calls, got.runnable) == ([("sql", {"input": "SELECT 1"})], ["sql"])


def test_a_server_tool_is_kept_and_its_large_result_goes_out_in_pieces():
    item = {"type": "image_generation_call", "id": "ig", "result": "x" * 200_000}
    got = trip(done(item), completed(output=[item]))
    assert [block["result"] for block in got.turn.blocks] == [item["result"]]
    assert (got.calls, got.turn.stop_reason) == ([], "end_turn")
    assert max(len(event.data) for event in got.events) < 65536


def test_the_final_output_finds_its_calls_by_id_in_any_order():
    output = [function("h", "{}"), function("g", A), function("f", "{}")]
    got = trip(added(function("f"), 0), added(function("g"), 1), completed(output=output))
    assert got.calls == [("f", {}), ("g", {"n": 1}), ("h", {})]
