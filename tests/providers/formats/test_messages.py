import pytest

from essessey_sync import Usage, reassemble
from essessey_sync.providers import to_messages
from essessey_sync.sse import frame
from tests.providers.hosts import DONE, GARBAGE, Trip, message, text_block, trip
from tests.support.turns import published, rich_turn


def tool(kind, *fragments):
    start = {"type": kind, "id": kind, "name": "f", "input": {}}
    return [
        start,
        *(
            each if each is GARBAGE else {"type": "input_json_delta", "partial_json": each}
            for each in fragments
        ),
    ]


def test_a_server_tool_is_kept_and_is_not_a_call():
    got = trip(*message(tool("server_tool_use", '{"q"', ": 1}"), stop="pause_turn"), DONE)
    assert (got.turn.blocks[0]["input"], got.calls) == ({"q": 1}, [])
    assert got.turn.stop_reason == "pause_turn"


def test_citations_redacted_thinking_and_compaction_are_kept():
    citation = {"type": "char_location", "cited_text": "x"}
    redacted = {"type": "redacted_thinking", "data": "abc"}
    got = trip(
        *message(
            [{"type": "compaction", "content": None}, {"type": "compaction_delta", "content": "S"}],
            [redacted],
            [*text_block("A"), {"type": "citations_delta", "citation": citation}],
        )
    )
    assert got.turn.blocks == [
        {"type": "compaction", "content": "S"},
        redacted,
        {"type": "text", "text": "A", "citations": [citation]},
    ]
    assert got.turn.text == "A"


def test_usage_is_revised_and_a_null_changes_nothing():
    events = message(text_block("A"))
    events[-2]["usage"] = {"input_tokens": None, "output_tokens": 7, "cache_read_input_tokens": 2}
    assert trip(*events).turn.usage == Usage(3, 7, 2)


@pytest.mark.parametrize(
    ("given", "stop_reason"),
    [
        ("end_turn", "tool_use"),
        ("max_tokens", "max_tokens"),
        ("model_context_window_exceeded", "max_tokens"),
        ("compaction", "pause_turn"),
        ("server_timeout", None),
    ],
)
def test_stop_reasons_map_to_ours(given, stop_reason):
    got = trip(*message(tool("tool_use"), stop=given))
    assert (got.turn.stop_reason, got.round.provider_stop) == (stop_reason, given)


def test_a_call_whose_only_fragment_was_skipped_does_not_become_empty():
    got = trip(*message(tool("tool_use", GARBAGE), stop="tool_use"))
    assert (got.calls, got.runnable) == ([("f", None)], [])


def test_text_survives_the_loss_of_its_start():
    events = message(text_block("A", "B"))
    events[1] = GARBAGE
    assert trip(*events).turn.text == "AB"


def test_a_call_that_comes_whole_in_the_start_is_published():
    start, _, stop = message()
    block = {"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}}
    start["message"] |= {"content": [block], "stop_reason": "tool_use"}
    got = trip(start, stop)
    assert (got.calls, got.runnable) == ([("f", {"n": 1})], ["f"])


def test_an_incomplete_call_is_not_run():
    events = message(tool("tool_use", "{}"), stop="tool_use")
    events[-3]["incomplete"] = True
    assert trip(*events).runnable == []


def test_after_a_fallback_only_the_new_models_calls_run():
    old, new = ([{"type": "tool_use", "id": name, "name": name}] for name in ("old", "new"))
    fallback = [{"type": "fallback", "from": {"model": "m"}, "to": {"model": "n"}}]
    got = trip(*message(old, fallback, new, stop="tool_use"))
    assert (got.runnable, got.round.model) == (["new"], "n")
    got = trip(*message(old, fallback, text_block("No need.")))
    assert (got.runnable, got.turn.stop_reason) == ([], "end_turn")


def test_a_call_that_is_sent_twice_runs_once():
    once = tool("tool_use", '{"n": 1}')
    got = trip(*message(once, once, tool("tool_use", '{"n": 2}'), stop="tool_use"))
    assert got.calls == [("f", {"n": 1}), ("f", {"n": 2})]


def test_usage_counts_every_iteration():
    events = message(text_block("A"))
    events[-2]["usage"]["iterations"] = [
        {"type": "compaction", "input_tokens": 900, "output_tokens": 40},
        {"type": "message", "input_tokens": 3, "output_tokens": 5, "cache_read_input_tokens": 2},
    ]
    assert trip(*events).turn.usage == Usage(903, 45, 2)


def test_the_container_is_saved_as_a_block_that_is_not_sent_back():
    events = message(text_block("A"))
    events[-2]["delta"]["container"] = {"id": "box"}
    turn = trip(*events).turn
    assert (turn.blocks[-1]["type"], turn.blocks[-1]["id"]) == ("container", "box")
    assert to_messages(turn, "anthropic")[0]["content"] == [{"type": "text", "text": "A"}]


def test_our_own_wire_can_be_relayed():
    events = published(rich_turn)
    assert Trip(map(frame, events)).turn.blocks == reassemble(events).blocks
