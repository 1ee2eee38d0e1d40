import base64
import json
import re
import struct
import zlib

import boto3
import pytest
from botocore.config import Config

from essessey_sync import Usage
from essessey_sync.providers import FORMATS, relay, run_tools, to_messages
from tests.providers.hosts import Trip
from tests.providers.random_rounds import SIGNATURE, converse
from tests.providers.request_rules import check
from tests.support.corpus import bedrock_cases, expected, totals

QUESTION = [{"role": "user", "content": [{"text": "Hi"}]}]
CALL = [{"toolUse": {"toolUseId": "a", "name": "f"}}, {"toolUse": {"input": '{"n": 1}'}}]
THROTTLED = {"throttlingException": {"message": "Slow down."}}


def event_stream(events):
    """Frame events in AWS's binary encoding."""
    body = b""
    for ((name, fields),) in (event.items() for event in events):
        kind = "exception" if name.endswith("Exception") else "event"
        headers = b"".join(
            struct.pack(f">B{len(k)}sBH{len(v)}s", len(k), k.encode(), 7, len(v), v.encode())
            for k, v in {":message-type": kind, f":{kind}-type": name}.items()
        )
        payload = json.dumps(fields).encode()
        frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
        body += frame + struct.pack(">I", zlib.crc32(frame))
    return body


@pytest.fixture(scope="module")
def session():
    return boto3.Session("unused", "unused", region_name="us-east-1")


@pytest.fixture
def ask(session, host):
    """Returns boto3's response, from a loopback host that plays these events."""
    config = Config(retries={"total_max_attempts": 1}, proxies={})
    client = session.client("bedrock-runtime", endpoint_url=host.url, config=config)

    def ask(events, messages=QUESTION):
        host.play(event_stream(events))
        return client.converse_stream(modelId="m", messages=messages)

    yield ask
    client.close()


@pytest.mark.parametrize("case", bedrock_cases())
def test_a_recording_gives_the_expected_values_and_a_request_that_boto3_accepts(case, ask):
    want, events = expected(case), list(map(json.loads, case.read_bytes().splitlines()))
    # The corpus leaves a section in think tags in the text.
    if tagged := re.fullmatch(r"\s*<(think\w*)>(.*?)</\1>\s*(.*)", want["text"], re.DOTALL):
        want |= {"thinking": tagged[2], "text": tagged[3]}
    for upstream in events, case.read_bytes(), ask(events):
        trip = Trip(upstream)
        for got in trip.turn, trip.round:
            assert (got.text, got.thinking) == (want["text"], want["thinking"])
            assert (got.status, got.stop_reason) == ("completed", want["stop_reason"])
            calls = [
                {"id": c.id, "name": c.name, "input": c.input} for c in got.runnable_tool_calls
            ]
            assert calls == want["tool_calls"]
            assert totals(got.usage) == want["total_usage"]
        assert (trip.round.format, trip.round.provider_stop) == ("bedrock", want["provider_stop"])
    for format in FORMATS:
        check(format, to_messages(trip.turn, format), ended=True)


def test_a_tool_loop_through_boto3_sends_reasoning_back_as_it_came(pub, ask, host):
    redacted = {"redactedContent": base64.b64encode(bytes(range(256)) * 400).decode()}
    thought = {"text": "Hm"}, {"signature": SIGNATURE}
    reasoning = ([None, *({"reasoningContent": d} for d in each)] for each in (thought, [redacted]))
    for events in converse(*reasoning, CALL, stop="tool_use"), converse([None, {"text": "Done."}]):
        response = ask(events, QUESTION + to_messages(pub.snapshot(), "bedrock"))
        run_tools(pub, relay(pub, response["stream"]), {"f": lambda n: n + 1})
    _, said, answered = (message["content"] for message in host.requests[1]["messages"])
    assert said == [
        {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": SIGNATURE}}},
        {"reasoningContent": redacted},
        {"toolUse": {"toolUseId": "a", "name": "f", "input": {"n": 1}}},
    ]
    assert answered == [{"toolResult": {"toolUseId": "a", "content": [{"text": "2"}]}}]
    assert (pub.snapshot().text, pub.snapshot().usage) == ("Done.", Usage(6, 10))


@pytest.mark.parametrize("ending", [[], [THROTTLED]], ids=["cut off", "exception"])
def test_a_stream_without_its_stop_fails_and_offers_no_call(ending, ask):
    events = [*converse(CALL)[:-2], *ending]
    for got in Trip(events), Trip(ask(events)):
        assert (got.turn.status, got.runnable) == ("failed", [])


def test_an_exception_event_is_named():
    assert "throttlingException" in str(Trip([THROTTLED]).failure)


@pytest.mark.parametrize(
    ("given", "stop_reason"),
    [
        ("content_filtered", "refusal"),
        ("model_context_window_exceeded", "max_tokens"),
        ("malformed_tool_use", None),
        ("something_new", None),
    ],
)
def test_only_a_normal_stop_offers_calls(given, stop_reason):
    got = Trip(converse(CALL, stop=given))
    assert (got.turn.stop_reason, got.runnable) == (stop_reason, [])


def test_the_stop_sequence_citations_and_images_are_kept():
    cited = {"citation": {"title": "T", "location": {"web": {"url": "u"}}}}
    pixels = [{"image": {"source": {"bytes": piece}}} for piece in ("YQ==", "Yg==")]
    events = converse([None, cited, {"text": "A"}], [{"image": {"format": "png"}}, *pixels])
    more = {"additionalModelResponseFields": {"stop_sequence": "END"}}
    events[-2] = {"messageStop": {"stopReason": "stop_sequence", **more}}
    turn = Trip(events).turn
    text, image = turn.blocks
    assert (text["text"], text["citations"][0]["url"], turn.stop_sequence) == ("A", "u", "END")
    assert (image["format"], base64.b64decode(image["data"])) == ("png", b"ab")
