"""`to_messages`, checked against each format's rules."""

import json
import re

import litellm
import pytest

from essessey_sync import InMemorySink, Publisher, TurnCancelled, UnsupportedFormat, reassemble
from essessey_sync.providers import FORMATS, relay, run_tools, to_messages
from essessey_sync.providers.fields import without
from essessey_sync.providers.history import NO_ANSWER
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
from tests.providers.random_rounds import SIGNATURE, converse
from tests.providers.request_rules import check
from tests.support.corpus import provider_cases
from tests.support.turns import published, rich_turn

every_format = pytest.mark.parametrize("format", FORMATS)


def checked(parsed, format, model=""):
    messages = to_messages(parsed, format, model=model)
    check(format, messages, ended=parsed.status != "streaming", model=model)
    assert to_messages(json.loads(json.dumps(parsed.to_dict())), format, model=model) == messages
    return messages


def item_done(**item):
    return response_event("output_item.done", item=item, output_index=item["id"])


THINKING = [{"type": "thinking", "thinking": ""}, {"type": "thinking_delta", "thinking": "Hm"}]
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
    "bedrock": converse(
        [
            None,
            {"reasoningContent": {"text": "Hm"}},
            {"reasoningContent": {"signature": SIGNATURE}},
        ],
        [{"toolUse": {"toolUseId": "a", "name": "f"}}],
        stop="tool_use",
    ),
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
        {"type": "message", "role": "assistant", "content": "Done."},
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
    "bedrock": [
        {
            "role": "assistant",
            "content": [
                {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": SIGNATURE}}},
                {"toolUse": {"toolUseId": "a", "name": "f", "input": {}}},
            ],
        },
        {
            "role": "user",
            "content": [{"toolResult": {"toolUseId": "a", "content": [{"text": "ok"}]}}],
        },
        {"role": "assistant", "content": [{"text": "Done."}]},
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
def test_a_turn_goes_back_round_by_round_with_its_signature(format):
    assert checked(tool_turn(SIGNED_CALLS[format]), format) == NEXT_REQUESTS[format]


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "bedrock"])
def test_the_official_sdk_sends_the_signature_on(format, sdks):
    turn = tool_turn(sdks.stream(format, sse(*SIGNED_CALLS[format])))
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
    own = [] if turn.stop_reason == "refusal" else [case.parent.name]
    for signature in re.findall(signed, case.read_text()):
        assert [format for format in FORMATS if signature in sent[format]] == own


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
    assert (sent.count("may or may not have taken effect"), sent.count("was not run")) == (1, 1)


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
def test_a_turn_stopped_before_it_said_anything_has_a_message_only_where_roles_alternate(
    format, frames
):
    messages = checked(stopped(frames), format)
    assert len(messages) == (format in ("openai-chat", "gemini", "bedrock"))
    assert all(NO_ANSWER in json.dumps(message) for message in messages)


def test_results_are_followed_by_a_message_only_once_the_turn_has_ended(pub):
    run_tools(pub, relay(pub, SIGNED_CALLS["openai-chat"]), {"f": lambda: "ok"})
    assert checked(pub.snapshot(), "openai-chat")[-1]["role"] == "tool"
    pub.cancel()
    assert checked(pub.snapshot(), "openai-chat")[-1] == {"role": "assistant", "content": NO_ANSWER}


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


def test_an_ended_turn_sends_back_no_open_server_call_and_nothing_that_names_it(pub):
    code = {"type": "server_tool_use", "id": "s", "name": "code_execution", "input": {}}
    caller = {"type": "code_execution_20250825", "tool_id": "s"}
    asked = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    frames = message([code], [asked | {"caller": caller}], stop="tool_use")
    run_tools(pub, relay(pub, frames), {"f": lambda: "ok"})
    assert checked(pub.snapshot(), "anthropic")[0]["content"] == [code, asked | {"caller": caller}]
    pub.finish()
    assert checked(pub.snapshot(), "anthropic")[0]["content"] == [asked]


def test_anthropic_gets_its_own_unfamiliar_blocks_and_not_the_applications(pub):
    listing = {"type": "mcp_tool_listing", "mcp_server_name": "m", "tools": []}
    relay(pub, message([listing]))
    pub.open_block({"type": "chart"}).close()
    assert checked(pub.snapshot(), "anthropic") == [{"role": "assistant", "content": [listing]}]


def test_of_a_refused_round_only_the_text_goes_back_and_to_anthropic_nothing():
    asked = [{"type": "tool_use", "id": "a", "name": "f"}]
    turn = Trip(message(SIGNED, text_block("Well"), asked, stop="refusal")).turn
    assert checked(turn, "anthropic") == []
    assert checked(turn, "openai-chat") == [{"role": "assistant", "content": "Well"}]


def test_an_empty_refusal_leaves_the_round_before_it_alone(pub):
    run_tools(pub, relay(pub, SIGNED_CALLS["anthropic"]), {"f": lambda: "ok"})
    relay(pub, message(stop="refusal"))
    pub.finish()
    assert checked(pub.snapshot(), "anthropic") == NEXT_REQUESTS["anthropic"][:2]


def test_before_a_fallback_only_text_goes_back():
    fallback = {"type": "fallback", "from": {"model": "m"}, "to": {"model": "n"}}
    old, new = ([{"type": "tool_use", "id": id, "name": "f"}] for id in "ab")
    turn = tool_turn(message(SIGNED, text_block("A"), old, [fallback], new, stop="tool_use"))
    said, answered, _ = (each["content"] for each in checked(turn, "anthropic"))
    assert [block["type"] for block in said] == ["text", "fallback", "tool_use"]
    assert answered == [{"type": "tool_result", "tool_use_id": "b", "content": "ok"}]


def test_an_image_that_a_stop_cut_short_does_not_go_back():
    image = {"inlineData": {"mimeType": "image/png", "data": "A" * 12_000}}
    events = Trip([candidate(image, finish="STOP")]).events
    assert checked(reassemble(events), "gemini")[0]["parts"] == [image]
    assert "inlineData" not in json.dumps(checked(reassemble(events[:4]), "gemini"))


def test_deepseek_gets_its_reasoning_back_even_if_empty_or_without_a_call():
    turn = tool_turn([chunk(reasoning_content=""), call("{}", "f", id="a"), chunk("tool_calls")])
    assert [m.get("reasoning_content") for m in checked(turn, "openai-chat")] == ["", None, ""]
    frame = chunk("stop", reasoning_content="Hm", content="A") | {"model": "deepseek-v4"}
    assert checked(Trip([frame]).turn, "openai-chat")[0]["reasoning_content"] == "Hm"


def test_private_fields_of_unknown_origin_go_to_no_named_model():
    frames = [without(frame, "model") for frame in SIGNED_CALLS["openai-chat"]]
    assert SIGNATURE not in json.dumps(checked(tool_turn(frames), "openai-chat", "other"))


def test_a_chat_hosts_private_fields_go_only_to_its_family_of_models():
    frames = [chunk(reasoning_content="Hm"), *SIGNED_CALLS["openai-chat"]]
    turn = tool_turn([frame | {"model": "moonshotai/kimi-k2-0905"} for frame in frames])
    assert checked(turn, "openai-chat", "kimi-latest") == checked(turn, "openai-chat")
    assert checked(turn, "openai-chat", "gpt-5")[0] == {
        "role": "assistant",
        "content": None,
        "tool_calls": [CHAT_CALL],
    }


@pytest.mark.parametrize("last", ["", "Hm"], ids=["signature alone", "with the whole text"])
def test_litellms_thinking_blocks_go_back_joined_and_signed(last):
    pieces = [{"thinking": "H"}, {"thinking": "m"}, {"thinking": last, "signature": SIGNATURE}]
    redacted = {"type": "redacted_thinking", "data": SIGNATURE}
    blocks = [*({"type": "thinking", **piece} for piece in pieces), redacted]
    thoughts = [
        chunk(thinking_blocks=[block], provider_specific_fields={"thinking_blocks": [block]})
        for block in blocks
    ]
    turn = tool_turn([*thoughts, call("{}", "f", id="a"), chunk("tool_calls")])
    signed = {"type": "thinking", "thinking": "Hm", "signature": SIGNATURE}
    assert checked(turn, "openai-chat")[0]["thinking_blocks"] == [signed, redacted]
    assert turn.thinking == "Hm"


@pytest.mark.filterwarnings("ignore:.*ReadOnly")  # Pydantic's, about LiteLLM's own types.
def test_claudes_signed_thinking_reaches_it_again_through_litellm(pub, host):
    litellm.telemetry = False
    host.play(sse(*SIGNED_CALLS["anthropic"]), sse(*message(text_block("Done."))))
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    options = {"api_base": host.url, "api_key": "k", "stream": True, "tools": tools}
    for _ in range(2):
        so_far = QUESTION + to_messages(pub.snapshot(), "openai-chat")
        stream = litellm.completion("anthropic/m", so_far, **options)
        run_tools(pub, relay(pub, stream), {"f": lambda: "ok"})
    assert host.requests[1]["messages"][1] == NEXT_REQUESTS["anthropic"][0]
    kinds = [block["type"] for block in pub.snapshot().blocks]
    assert (kinds, pub.snapshot().thinking) == (
        ["thinking", "tool_use", "tool_result", "text"],
        "Hm",
    )


def test_thinking_between_tags_goes_back_in_them_only_with_calls():
    thought = chunk(content="<think>Hm</think>\n\nA")
    turn = tool_turn([thought, call("{}", "f", id="a"), chunk("tool_calls")])
    assert checked(turn, "openai-chat")[0]["content"] == "<think>Hm</think>\n\nA"
    assert checked(Trip([thought, chunk("stop")]).turn, "openai-chat")[0]["content"] == "A"


@every_format
@pytest.mark.parametrize("field", ["message", "fields", "item", "field", "model", "signature"])
def test_provider_data_of_the_wrong_kind_is_left_out(pub, format, field):
    provider = {"format": format, field: 1}
    pub.open_block({"type": "thinking", "provider": provider}).close()
    pub.open_block({"type": "text", "text": "A", "provider": provider}).close()
    assert '"A"' in json.dumps(checked(pub.snapshot(), format))


def test_gemini_gets_a_result_that_is_nested_too_deeply_as_text(pub):
    deep = "[" * 500 + "]" * 500
    pub.tool_call("a", "f")
    pub.tool_result("a", deep)
    answer = checked(pub.snapshot(), "gemini")[1]["parts"][0]["functionResponse"]
    assert answer["response"] == {"output": deep}


def test_editing_the_messages_leaves_the_turn_alone():
    turn = tool_turn(SIGNED_CALLS["anthropic"])
    to_messages(turn, "anthropic")[0]["content"][0]["signature"] = ""
    assert to_messages(turn, "anthropic") == NEXT_REQUESTS["anthropic"]


def test_misuse_is_named(pub):
    with pytest.raises(UnsupportedFormat, match="openai-chat"):
        to_messages(pub.snapshot(), "openai")
    with pytest.raises(TypeError, match="snapshot"):
        to_messages(QUESTION, "gemini")
