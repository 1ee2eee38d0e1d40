import json
import random

import pytest
from google import genai
from google.genai import types

from essessey_sync import Usage
from essessey_sync.dialects import to_ui_message
from essessey_sync.providers import relay, run_tools, to_messages
from tests.providers.hosts import Trip, candidate, sse, trip

STOP = candidate(finish="STOP")


def function(**fields):
    return candidate({"functionCall": fields})


def by_path(*pieces):
    middle = (function(partialArgs=[piece], willContinue=True) for piece in pieces)
    return [function(name="f", willContinue=True), *middle, function(), STOP]


def leaves(value, path="$"):
    """Yield the pieces of each scalar in `value`."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from leaves(child, f"{path}.{key}" if key.isalpha() else f"{path}['{key}']")
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from leaves(child, f"{path}[{index}]")
    elif isinstance(value, str):
        pieces = [{"jsonPath": path, "stringValue": char, "willContinue": True} for char in value]
        yield [*pieces, {"jsonPath": path, "stringValue": ""}]
    else:
        field = {bool: "boolValue", type(None): "nullValue"}.get(type(value), "numberValue")
        yield [{"jsonPath": path, field: value}]


def random_value(rng, depth, lists):
    kind = rng.randrange(3) if depth else 1
    if depth < 3 and kind == 1:
        keys = rng.sample(["a", "b", "c", "x.y", "é"], rng.randint(1, 3))
        return {key: random_value(rng, depth + 1, lists) for key in keys}
    if depth < 3 and kind == 2 and lists:
        return [random_value(rng, depth + 1, lists) for _ in range(rng.randint(1, 3))]
    return rng.choice(["", 'q"\\\n', "🙂}", 0, 1.5, True, False, None])


@pytest.mark.parametrize("in_order", [True, False])
def test_arguments_streamed_by_path_give_the_same_value(in_order):
    rng = random.Random(1)
    for _ in range(150):
        value = random_value(rng, 0, lists=in_order)
        scalars = list(leaves(value))
        if not in_order:
            rng.shuffle(scalars)
        got = Trip(by_path(*(piece for pieces in scalars for piece in pieces)))
        assert got.calls == [("f", value)]
        if in_order:
            compact = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
            assert got.turn.tool_calls[0].arguments == compact


def test_arguments_streamed_by_path_are_published_as_they_come(pub):
    def upstream():
        frames = by_path({"jsonPath": "$.city", "stringValue": "Os", "willContinue": True})
        yield from frames[:2]
        assert pub.snapshot().tool_calls[0].arguments == '{"city":"Os'
        yield function(partialArgs=[{"jsonPath": "$.city", "stringValue": "lo"}])
        yield STOP

    assert relay(pub, upstream()).runnable_tool_calls[0].input == {"city": "Oslo"}


@pytest.mark.parametrize(
    "piece",
    [
        {"jsonPath": "$.b", "stringValue": "unfinished", "willContinue": True},
        {"jsonPath": "$.b[5]", "numberValue": 1},
        {"jsonPath": "$.a.b", "numberValue": 1},
        {"jsonPath": "$[*]", "numberValue": 1},
    ],
)
def test_a_call_with_a_value_that_cannot_be_placed_is_not_run(piece):
    assert Trip(by_path({"jsonPath": "$.a", "numberValue": 1}, piece)).runnable == []


def test_stop_on_every_chunk_ends_nothing_and_calls_get_ids():
    call = {"functionCall": {"name": "f", "args": {"snake_case": None}}}
    got = trip(candidate({"text": "A"}, finish="STOP"), candidate(call, call, finish="STOP"))
    assert (got.turn.text, got.calls) == ("A", [("f", {"snake_case": None})] * 2)
    assert (got.turn.stop_reason, got.runnable) == ("tool_use", ["f", "f"])


def test_a_body_torn_after_a_stop_is_cut_off():
    chunk = sse(candidate({"text": "A"}, finish="STOP"))
    assert trip(chunk, chunk[:30]).turn.status == "failed"


@pytest.mark.parametrize(
    ("last", "stop_reason"),
    [
        (candidate(finish="MAX_TOKENS"), "max_tokens"),
        (candidate(finish="CONTINUATION"), "max_tokens"),
        (candidate(finish="SOMETHING_NEW"), None),
        (candidate(finish="RECITATION"), "refusal"),
        ({"promptFeedback": {"blockReason": "OTHER"}}, "refusal"),
        (candidate(finish="MALFORMED_FUNCTION_CALL"), None),
        (candidate(finish="FINISH_REASON_UNSPECIFIED"), None),
        (candidate(finish="STOP", index=1), None),
    ],
)
def test_only_stop_offers_calls(last, stop_reason):
    got = trip(function(name="f"), last)
    assert (got.turn.stop_reason, got.runnable) == (stop_reason, [])


def test_the_sdks_snake_case_dumps_and_the_unframed_array_are_read():
    usage = {"promptTokenCount": 9, "cachedContentTokenCount": 4, "thoughtsTokenCount": 2}
    thought = {"text": "Hm", "thought": True}
    chunk = candidate(thought, {"text": "A"}, finish="STOP") | {"usageMetadata": usage}
    dump = types.GenerateContentResponse.model_validate(chunk).model_dump()
    for upstream in [dump], json.dumps([chunk], indent=2).encode():
        got = Trip(upstream)
        assert (got.turn.thinking, got.turn.text, got.turn.usage) == ("Hm", "A", Usage(5, 2, 4))
        assert got.round.provider_stop == "STOP"


def test_grounding_and_citations_become_sources():
    chunks = [
        {"web": {"uri": "https://u", "title": "T"}},
        {"retrievedContext": {"title": "Manual"}},
    ]
    cited = {"citationSources": [{"uri": "https://v"}]}
    frame = candidate({"text": "A"}, groundingMetadata={"groundingChunks": chunks})
    turn = trip(frame, frame, candidate(finish="STOP", citationMetadata=cited)).turn
    sources = [part["sourceId"] for part in to_ui_message(turn)["parts"] if "sourceId" in part]
    assert sources == ["https://u", "Manual", "https://v"]


def test_an_image_from_the_sdk_goes_out_in_pieces(sdks):
    image = {"mimeType": "image/png", "data": "/+8A" * 50_000}
    body = sse(candidate({"partMetadata": {"a": 1}, "inlineData": image}, finish="STOP"))
    got = Trip(sdks.stream("gemini", body))
    assert [(b["type"], b["data"]) for b in got.turn.blocks] == [("inlineData", image["data"])]
    assert max(len(event.data) for event in got.events) < 65536


def automatic_turn(pub, host, *last_parts, chat=False, **options):
    """The SDK itself runs `charge` twice, and it fails the second time. Returns each run."""
    charged = []

    def charge(amount: int) -> str:
        charged.append(amount)
        if amount == 2:
            raise ValueError("private")
        return "paid"

    calls = [[{"functionCall": {"name": "charge", "args": {"amount": n}}}] for n in (1, 2)]
    usage = {"usageMetadata": {"promptTokenCount": 3, "candidatesTokenCount": 5}}
    for number, parts in enumerate([*calls, last_parts]):
        host.play(sse(candidate(*parts, finish="STOP") | usage | {"responseId": f"r{number}"}))
    client = genai.Client(api_key="k", vertexai=False, http_options={"base_url": host.url})
    config = {"tools": [charge], "automatic_function_calling": options}
    if chat:
        stream = client.chats.create(model="m", config=config).send_message_stream("Hi")
    else:
        stream = client.models.generate_content_stream(model="m", contents="Hi", config=config)
    run_tools(pub, relay(pub, stream), {"charge": charge})
    return charged


@pytest.mark.parametrize("options", [{}, {"ignore_call_history": True}, {"chat": True}], ids=str)
def test_calls_that_the_sdk_ran_are_rounds_of_their_own_and_do_not_run_again(pub, host, options):
    assert automatic_turn(pub, host, {"text": "Done."}, **options) == [1, 2]
    turn = pub.snapshot()
    assert (turn.stop_reason, turn.usage) == ("end_turn", Usage(9, 15))
    roles = [content["role"] for content in to_messages(turn, "gemini")]
    assert roles == ["model", "user", "model", "user", "model"]
    assert "private" not in json.dumps(turn.to_dict())
    if not options:
        assert turn.executions[0].result == "paid" and turn.executions[1].is_error


def test_a_call_past_the_sdks_limit_is_left_to_run_tools(pub, host):
    third = {"functionCall": {"name": "charge", "args": {"amount": 3}}}
    assert automatic_turn(pub, host, third, maximum_remote_calls=3) == [1, 2, 3]
