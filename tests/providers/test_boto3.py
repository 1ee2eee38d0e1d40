"""boto3's `converse_stream()` against a host on loopback."""

import json
import struct
import zlib

import boto3
import pytest
from botocore.config import Config

from essessey_sync import TurnCancelled, Usage
from essessey_sync.providers import relay
from tests.providers.hosts import Trip
from tests.providers.loopback import Refusal, Silence
from tests.support.waiting import in_thread, wait_until


def framed(name, fields, kind="event"):
    """One message of AWS's binary event stream."""
    headers = b""
    for key, value in (":message-type", kind), (f":{kind}-type", name):
        headers += bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value))
        headers += value.encode()
    payload = json.dumps(fields).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


HELLO = framed("messageStart", {"role": "assistant"}) + framed(
    "contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "Hello"}}
)
ENDING = framed("messageStop", {"stopReason": "end_turn"}) + framed(
    "metadata", {"usage": {"inputTokens": 3, "outputTokens": 5, "totalTokens": 8}}
)


@pytest.fixture
def ask(host):
    client = boto3.client(
        "bedrock-runtime",
        endpoint_url=host.url,
        region_name="us-east-1",
        aws_access_key_id="k",
        aws_secret_access_key="k",
        config=Config(retries={"total_max_attempts": 1}),
    )
    messages = [{"role": "user", "content": [{"text": "Hi"}]}]
    yield lambda: client.converse_stream(modelId="m", messages=messages)
    client.close()


def test_the_response_or_its_stream_is_read_and_the_connection_is_kept(host, ask):
    host.play(*[HELLO + ENDING] * 3)
    for upstream in ask, lambda: ask()["stream"], ask:
        got = Trip(upstream)
        assert (got.turn.text, got.turn.usage, got.round.format) == (
            "Hello",
            Usage(3, 5),
            "bedrock",
        )
    assert len(host.clients) == 1


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (
            HELLO + framed("modelStreamErrorException", {"message": "SECRET"}, "exception"),
            "modelStreamErrorException",
        ),
        (
            Refusal(429, {"message": "SECRET"}, [("x-amzn-errortype", "ThrottlingException")]),
            "ThrottlingException",
        ),
    ],
    ids=["in the stream", "at the request"],
)
def test_an_exception_is_an_upstream_error(host, ask, answer, code):
    host.play(answer)
    got = Trip(ask)
    assert (got.turn.status, got.failure.error["Code"]) == ("failed", code)
    assert "SECRET" not in str(got.failure)


def test_a_stream_that_ends_in_mid_message_fails(host, ask):
    host.play(HELLO + ENDING[:20])
    assert "cut off" in str(Trip(ask).failure)


def test_a_stop_hangs_up_on_a_silent_host(host, ask, pub):
    host.play(Silence(HELLO))
    producer = in_thread(relay, pub, ask)
    wait_until(lambda: pub.snapshot().text)
    pub.cancel()
    assert isinstance(producer.exception(20), TurnCancelled)
    assert host.hung_up.wait(20)
