"""`to_messages`, checked against the SDKs' own request types."""

import json
import re
from collections.abc import Iterator
from functools import cache

import pytest
from anthropic.types.beta import BetaMessageParam
from google.genai.types import Content
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from pydantic import TypeAdapter

from essessey_sync import InMemorySink, Publisher, TurnCancelled, UnsupportedFormat, reassemble
from essessey_sync.providers import FORMATS, relay, run_tools, to_messages
from tests.providers.hosts import (
    QUESTION,
    Trip,
    call,
    candidate,
    chunk,
    completed,
    message,
    response_event,
    sse,
    text_block,
)
from tests.support.corpus import provider_cases
from tests.support.turns import published, rich_turn

SIGNATURE = "U0lHTkVE"
REQUEST_TYPES = {
    "anthropic": BetaMessageParam,
    "openai-chat": ChatCompletionMessageParam,
    "openai-responses": ResponseInputItemParam,
    "gemini": Content,
}
every_format = pytest.mark.parametrize("format", FORMATS)


@cache
def adapter(format):
    return TypeAdapter(list[REQUEST_TYPES[format]])


def exhaust(value):
    """Pydantic checks an `Iterable` field only as it is read."""
    if isinstance(value, dict | list | Iterator):
        for child in value.values() if isinstance(value, dict) else value:
            exhaust(child)


def checked(parsed, format):
    messages = to_messages(parsed, format)
    exhaust(adapter(format).validate_python(messages))
    assert to_messages(json.loads(json.dumps(parsed.to_dict())), format) == messages
    return messages


def item_done(**item):
    return response_event("output_item.done", item=item, output_index=item["id"])


THINKING = [{"type": "thinking"}, {"type": "thinking_delta", "thinking": "Hm"}]
SIGNED = [*THINKING, {"type": "signature_delta", "signature": SIGNATURE}]
REASONING = {"type": "reasoning", "id": "rs", "summary": [{"type": "summary_text", "text": "Hm"}]}
FUNCTION = {"type": "function_call", "id": "fc", "call_id": "a", "name": "f", "arguments": "{}"}
SIGNED_CALLS = {
    "anthropic": message(SIGNED, [{"type": "tool_use", "id": "a", "name": "f"}], stop="tool_use"),
    "openai-chat": [
        chunk(reasoning_details=[{"type": "reasoning.text", "index": 0, "text": "H"}]),
        chunk(reasoning_details=[{"type": "reasoning.text", "index": 0, "text": "m"}]),
        call("{}", "f", id="a"),
        chunk(reasoning_details=[{"type": "reasoning.text", "index": 0, "signature": SIGNATURE}]),
        chunk("tool_calls"),
    ],
    "openai-responses": [
        item_done(**REASONING, encrypted_content=SIGNATURE),
        item_done(**FUNCTION),
        completed(),
    ],
    "gemini": [
        candidate({"text": "Hm", "thought": True}),
        candidate({"functionCall": {"name": "f"}, "thoughtSignature": SIGNATURE}, finish="STOP"),
    ],
}
CHAT_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
NEXT_REQUESTS = {
    "anthropic": [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm", "signature": SIGNATURE},
                {"type": "tool_use", "id": "a", "name": "f", "input": {}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "ok"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Done."}]},
    ],
    "openai-chat": [
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [CHAT_CALL],
            "reasoning_details": [
                {"type": "reasoning.text", "index": 0, "text": "Hm", "signature": SIGNATURE}
            ],
        },
        {"role": "tool", "tool_call_id": "a", "content": "ok"},
        {"role": "assistant", "content": "Done."},
    ],
    "openai-responses": [
        REASONING | {"encrypted_content": SIGNATURE},
        FUNCTION,
        {"type": "function_call_output", "call_id": "a", "output": "ok"},
        {"role": "assistant", "content": "Done."},
    ],
    "gemini": [
        {
            "role": "model",
            "parts": [{"functionCall": {"name": "f", "args": {}}, "thoughtSignature": SIGNATURE}],
        },
        {
            "role": "user",
            "parts": [{"functionResponse": {"name": "f", "response": {"output": "ok"}}}],
        },
        {"role": "model", "parts": [{"text": "Done."}]},
    ],
}


def tool_turn(upstream):
    def produce(pub):
        run_tools(pub, relay(pub, upstream), {"f": lambda: "ok"})
        pub.text("Done.")

    return reassemble(published(produce))


def stopped(frames):
    sink = InMemorySink()
    pub = Publisher(sink)

    def upstream():
        yield from frames
        pub.cancel()

    with pytest.raises(TurnCancelled):
        relay(pub, upstream())
    return reassemble(sink.events)


@every_format
def test_a_turn_goes_back_round_by_round_with_its_signature(format, sdks):
    turn = tool_turn(sdks.stream(format, sse(*SIGNED_CALLS[format])))
    assert checked(turn, format) == NEXT_REQUESTS[format]
    relay(Publisher(InMemorySink()), sdks.stream(format, sdks.body, to_messages(turn, format)))
    assert SIGNATURE in json.dumps(sdks.requests[-1])


@every_format
def test_a_signature_never_goes_to_another_format(format):
    turn = tool_turn(SIGNED_CALLS[format])
    for other in set(FORMATS) - {format}:
        sent = json.dumps(checked(turn, other))
        assert SIGNATURE not in sent and '"Hm"' not in sent and "provider" not in sent


@pytest.mark.parametrize("case", provider_cases())
def test_every_recording_makes_valid_messages_and_keeps_its_signatures(case):
    turn = Trip(case.read_bytes()).turn
    sent = {format: json.dumps(checked(turn, format)) for format in FORMATS}
    signed = r'"(?:signature|thoughtSignature|data)": ?"([^"\\]{20,})"'
    for signature in re.findall(signed, case.read_text()):
        assert [format for format in FORMATS if signature in sent[format]] == [case.parent.name]


def test_results_follow_their_calls_in_the_order_of_the_calls():
    turn = reassemble(published(rich_turn))
    roles = [(m["role"], m.get("tool_call_id")) for m in checked(turn, "openai-chat")]
    assert roles == [("assistant", None), ("tool", "a"), ("tool", "b"), ("assistant", None)]
    results = checked(turn, "anthropic")[1]["content"]
    assert [(r["tool_use_id"], r.get("is_error")) for r in results] == [("a", True), ("b", None)]
    assert [p["functionResponse"]["response"] for p in checked(turn, "gemini")[1]["parts"]] == [
        {"error": "no station"},
        {"output": {"temp_c": 4}},
    ]


@every_format
def test_after_a_stop_dangling_calls_get_an_error_and_valid_arguments(format):
    turn = stopped([call('{"n": 1}', "f", id="a"), call('{"n": ', "f", id="b")])
    sent = json.dumps(checked(turn, format))
    assert (sent.count("was interrupted"), sent.count("invalid_json")) == (2, 1)


@every_format
@pytest.mark.parametrize(
    "frames",
    [
        message(THINKING)[:3],
        message(SIGNED)[:-2],
        SIGNED_CALLS["openai-responses"][:1],
        message([{"type": "server_tool_use", "id": "s", "name": "web_search"}])[:-2],
        [],
    ],
    ids=["unsigned", "only thinking", "only reasoning", "server call", "nothing"],
)
def test_a_turn_stopped_before_it_said_anything_makes_no_message(format, frames):
    assert checked(stopped(frames), format) == []


def test_anthropic_gets_no_unsigned_thinking_blank_text_or_illegal_id():
    ids = "f.x:0", "f:x.0"
    calls = ([{"type": "tool_use", "id": id, "name": "f"}] for id in ids)
    turn = Trip(message(THINKING, text_block(" "), text_block("A"), text_block("\n"), *calls)).turn
    said, answered = (each["content"] for each in checked(turn, "anthropic"))
    assert said[0] == {"type": "text", "text": "A\n"}
    sent = [block["id"] for block in said[1:]]
    assert sent == [block["tool_use_id"] for block in answered] and len(set(sent)) == 2
    assert all(re.fullmatch(r"[\w-]+", id) for id in sent)


def test_a_paused_server_call_goes_back_and_its_continuation_joins_it(pub):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    relay(pub, message([search], stop="pause_turn"))
    assert checked(pub.snapshot(), "anthropic") == [{"role": "assistant", "content": [search]}]
    relay(pub, message([found]))
    assert [each["content"] for each in checked(pub.snapshot(), "anthropic")] == [[search, found]]


def test_chat_gets_back_the_reasoning_fields_that_its_host_needs_for_tools():
    extra = {"google": {"thought_signature": SIGNATURE}}
    thought = chunk(reasoning_content="Hm")
    turn = tool_turn([thought, call("{}", "f", id="a", extra_content=extra), chunk("stop")])
    first = checked(turn, "openai-chat")[0]
    assert (first["reasoning_content"], first["tool_calls"][0]["extra_content"]) == ("Hm", extra)
    plain = Trip([thought, chunk("stop", content="A")]).turn
    assert checked(plain, "openai-chat") == [{"role": "assistant", "content": "A"}]


@pytest.mark.parametrize("store", [True, False])
def test_responses_gets_unencrypted_reasoning_and_the_ids_after_it_only_if_stored(store):
    created = response_event("created", response={"store": store})
    turn = tool_turn([created, item_done(**REASONING), item_done(**FUNCTION), completed()])
    ids = [item["id"] for item in checked(turn, "openai-responses") if "id" in item]
    assert ids == (["rs", "fc"] if store else [])


def test_a_custom_tool_call_goes_back_as_one():
    item = {"type": "custom_tool_call", "call_id": "a", "name": "f", "input": "SELECT 1"}
    said, answered = checked(Trip([item_done(**item, id="c"), completed()]).turn, FORMATS[2])
    assert (said, answered["type"]) == (item, "custom_tool_call_output")


def test_editing_the_messages_leaves_the_turn_alone():
    turn = tool_turn(SIGNED_CALLS["anthropic"])
    to_messages(turn, "anthropic")[0]["content"][0]["signature"] = ""
    assert to_messages(turn, "anthropic") == NEXT_REQUESTS["anthropic"]


def test_misuse_is_named(pub):
    with pytest.raises(UnsupportedFormat, match="openai-chat"):
        to_messages(pub.snapshot(), "openai")
    with pytest.raises(TypeError, match="snapshot"):
        to_messages(QUESTION, "gemini")
