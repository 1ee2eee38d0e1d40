"""What `relay` takes, how a round ends, and what happens to the upstream."""

import base64
import io
import json
import random
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from unittest.mock import Mock

import anthropic
import httpx
import pytest

from essessey_sync import (
    EssesseyError,
    ParsedStream,
    ProtocolError,
    PublicError,
    Publisher,
    TurnCancelled,
    UnsupportedFormat,
    UpstreamError,
    Usage,
    reassemble,
)
from essessey_sync.providers import FORMATS, NotAStream, detect_format, relay, to_messages
from essessey_sync.providers.formats.chat import ChatTranslator
from essessey_sync.providers.relaying import Attempt
from tests.providers.hosts import (
    DONE,
    GARBAGE,
    Trip,
    call,
    candidate,
    chunk,
    completed,
    message,
    response_event,
    sse,
    text_block,
    trip,
)
from tests.support.corpus import provider_cases

HELLO = {
    "openai-chat": [chunk(role="assistant", content="Hel"), chunk(content="lo"), chunk("stop")],
    "anthropic": message(text_block("Hel", "lo")),
    "gemini": [candidate({"text": "Hel"}), candidate({"text": "lo"}, finish="STOP")],
    "openai-responses": [
        response_event("output_text.delta", delta="Hel"),
        response_event("output_text.delta", delta="lo"),
        completed(),
    ],
}
CHAT = HELLO["openai-chat"]
every_format = pytest.mark.parametrize("format", HELLO)


class Closable:
    def __init__(self, items):
        self.items = iter(items)
        self.closed = False

    def __iter__(self):
        return self.items

    def close(self):
        self.closed = True


@every_format
@pytest.mark.parametrize(
    "shape",
    [
        list,
        lambda frames: sse(*frames),
        lambda frames: io.BytesIO(sse(*frames)),
        lambda frames: (bytes([byte]) for byte in sse(*frames)),
        lambda frames: httpx.Response(200, content=iter([sse(*frames)])),
        lambda frames: [sse(*frames).rstrip()],
        lambda frames: sse(*frames).replace(b"\n\n", b"\n"),
        lambda frames: "\n".join(map(json.dumps, frames)).encode(),
        lambda frames: lambda: frames,
    ],
    ids=[
        "dicts",
        "bytes",
        "file",
        "single bytes",
        "response",
        "no last blank line",
        "no blank lines",
        "JSON lines",
        "function",
    ],
)
def test_every_shape_of_upstream_is_read(format, shape):
    got = Trip(shape(HELLO[format]))
    assert (got.turn.text, got.turn.stop_reason, got.round.format) == ("Hello", "end_turn", format)


@every_format
def test_the_first_payload_tells_the_format(format):
    assert detect_format(HELLO[format][0]) == format


@pytest.mark.parametrize("payload", [{"type": "ping"}, {"error": {}}, {"type": []}, [], "x", None])
def test_other_payloads_tell_no_format(payload):
    assert detect_format(payload) is None


@every_format
def test_each_chunk_is_published_before_the_next_is_read(pub, format):
    seen = []

    def upstream():
        for payload in HELLO[format]:
            seen.append(pub.snapshot().text)
            yield sse(payload)

    relay(pub, upstream())
    assert "Hel" in seen


def test_rounds_add_up_and_the_last_one_names_the_stop_reason(pub, sink):
    usage = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 2}}
    with pub:
        first = relay(pub, [call("{}", "f", id="a"), chunk("tool_calls"), usage])
        pub.tool_result("a", "ok")
        second = relay(pub, [chunk("length", content="Long"), usage])
        assert pub.snapshot().status == "streaming"
    turn = reassemble(sink.events)
    assert (first.text, first.stop_reason, first.provider_stop) == ("", "tool_use", "tool_calls")
    assert (second.text, second.tool_calls, second.usage) == ("Long", [], Usage(10, 2))
    assert (second.model, second.provider_id) == ("m", "c")
    assert (turn.usage, turn.stop_reason, len(turn.rounds)) == (Usage(20, 4), "max_tokens", 2)
    assert ParsedStream.from_dict(json.loads(json.dumps(second.to_dict()))).text == "Long"


def test_a_cut_off_round_is_retracted_by_its_retry(pub, sink):
    with pub:
        with pytest.raises(UpstreamError, match="cut off") as raised:
            relay(pub, [chunk(content="One"), call("", "erase", id="a")])
        relay(pub, [call("{}", "read", id="a"), chunk("tool_calls")])
    assert (raised.value.partial.text, raised.value.partial.status) == ("One", "failed")
    turn = reassemble(sink.events)
    assert [(call.name, call.input) for call in turn.tool_calls] == [("read", {})]
    assert turn.text == ""
    assert [call.name for call in turn.runnable_tool_calls] == ["read"]


def test_each_fallback_is_tried_in_turn_and_sees_no_failed_round(pub, sink):
    usage = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 2}}
    seen = []

    def refused():
        raise ConnectionRefusedError

    def working():
        seen.append(pub.snapshot().text)
        return [*CHAT, usage]

    with pub:
        pub.text("Well: ")
        cut_off = [chunk(content="Good"), usage]
        round = relay(pub, cut_off, fallbacks=[refused, working, lambda: pytest.fail("tried")])
    turn = reassemble(sink.events)
    assert (seen, round.text, turn.text) == (["Well: "], "Hello", "Well: Hello")
    assert (turn.status, turn.usage) == ("completed", Usage(20, 4))


def test_the_last_fallbacks_error_is_raised(pub, sink):
    with pub, pytest.raises(UpstreamError, match="ZeroDivisionError") as raised:
        relay(pub, CHAT[:1], fallbacks=[lambda: 1 / 0])
    assert (raised.value.partial.text, reassemble(sink.events).status) == ("", "failed")


def test_a_request_that_fails_to_open_costs_no_earlier_text(pub):
    @contextmanager
    def refused():
        raise ConnectionRefusedError
        yield

    pub.text("Well: ")
    relay(pub, refused(), fallbacks=[lambda: CHAT])
    assert pub.snapshot().text == "Well: Hello"


@pytest.mark.parametrize("body", [b'{"detail": "SECRET"}', b"<p>SECRET</p>", b""])
def test_a_plain_clients_error_status_is_an_upstream_error(body):
    failure = Trip(httpx.Response(429, content=iter([body]))).failure
    assert "(429)" in str(failure) and "SECRET" not in str(failure)


def test_no_request_is_opened_once_the_turn_is_stopped(pub):
    def stopped():
        pub.cancel()
        raise ConnectionResetError

    for upstream in stopped, lambda: pytest.fail("opened"):
        with pytest.raises(TurnCancelled):
            relay(pub, upstream, fallbacks=[lambda: pytest.fail("tried")])


@pytest.mark.parametrize("fallbacks", [lambda: CHAT, [CHAT], None])
def test_fallbacks_must_be_functions(pub, fallbacks):
    with pytest.raises(TypeError, match="list of functions"):
        relay(pub, CHAT, fallbacks=fallbacks)


@every_format
def test_pushed_bytes_give_the_events_that_pulled_ones_do(format, pub, sink):
    body = sse(*HELLO[format])
    attempt = Attempt(pub)
    with pub:
        attempt.begin()
        any(attempt.feed(body[at : at + 7]) for at in range(0, len(body), 7))
        assert attempt.finish().text == "Hello"
    assert [e.data for e in sink.events[1:]] == [e.data for e in Trip(body).events[1:]]


def test_an_sdks_large_bytes_go_out_in_small_events(sdks):
    image = base64.b64encode(random.Random(0).randbytes(600_000)).decode()
    part = {"inlineData": {"mimeType": "image/png", "data": image}}
    got = Trip(sdks.stream("gemini", sse(candidate(part, finish="STOP"))))
    assert image in json.dumps(got.turn.blocks)
    assert max(len(event.data) for event in got.events) < 200_000


def test_catching_the_error_does_not_make_the_turn_look_finished(pub, sink):
    with pub, pytest.raises(UpstreamError):
        relay(pub, CHAT[:1])
    assert reassemble(sink.events).status == "failed"


@pytest.mark.parametrize("body", [b"", DONE, b": wait\n\n", b"<html>Bad gateway</html>"])
def test_a_body_with_no_chunk_fails(body):
    assert "before its first chunk" in str(trip(body).failure)


@pytest.mark.parametrize(
    "error",
    [
        b'data: {"error": {"code": "quota", "message": "SECRET"}}\n\n',
        b'event: error\ndata: {"code": "quota", "message": "SECRET"}\n\n',
        b'data: {"type": "error", "code": "quota", "message": "SECRET"}\n\n',
        b'{\n  "error": {\n    "status": "quota",\n    "message": "SECRET"\n  }\n}',
        b'[{"error": {"status": "quota", "message": "SECRET"}}]',
        b'error: {"code": "quota", "message": "SECRET"}\n\ndata: [DONE]\n\n',
    ],
)
@pytest.mark.parametrize("format", [*HELLO, None])
def test_an_error_is_named_by_its_code_and_its_message_is_not_spread(format, error, caplog):
    got = trip(*HELLO.get(format, [])[:1], error)
    assert "quota" in str(got.failure)
    assert got.failure.error["message"] == "SECRET"
    assert got.turn.error.type == "upstream_error"
    assert "SECRET" not in caplog.text + got.body.decode()


def test_a_failing_read_keeps_what_arrived_and_its_cause():
    def upstream():
        yield CHAT[0]
        raise ConnectionResetError

    got = Trip(upstream())
    assert isinstance(got.failure.__cause__, ConnectionResetError)
    assert got.round.text == got.turn.text == "Hel"


def test_a_public_error_from_the_users_generator_stays_public(pub):
    def upstream():
        yield CHAT[0]
        raise PublicError("Out of credit.")

    with pytest.raises(PublicError):
        relay(pub, upstream())


@every_format
@pytest.mark.parametrize("bad", [b"data: {SECRET\n\n", b"data: 7\n\n", b'dat: {"SECRET": \n\n'])
def test_a_frame_that_does_not_parse_is_logged_and_skipped(format, bad, caplog):
    got = trip(HELLO[format][0], bad, *HELLO[format][1:])
    assert (got.turn.text, got.turn.status, got.round.skipped) == ("Hello", "completed", 1)
    assert got.turn.skipped == 1
    assert "Skipped" in caplog.text and "SECRET" not in caplog.text


def test_a_frame_of_the_wrong_shape_is_skipped():
    got = trip(CHAT[0], {"choices": [{"delta": 5}]}, chunk(content=5), *CHAT[1:])
    assert (got.turn.text, got.round.skipped) == ("Hello", 2)


@pytest.mark.parametrize("bug", [KeyError, TypeError, AttributeError])
def test_a_translators_own_bug_is_not_taken_for_a_bad_frame(pub, monkeypatch, bug):
    monkeypatch.setattr(ChatTranslator, "feed", Mock(side_effect=bug))
    with pub, pytest.raises(bug):
        relay(pub, CHAT)
    assert pub.snapshot().status == "failed"


@pytest.mark.parametrize("depth", [70, 500, 990, 100_000])
def test_a_frame_that_is_nested_too_deeply_is_skipped(depth):
    nested = []
    for _ in range(depth):
        nested = [nested]
    raw = b'data: {"choices": [], "x": %s%s}\n\n' % (b"[" * depth, b"]" * depth)
    for upstream in [sse(CHAT[0], raw, *CHAT[1:])], [CHAT[0], chunk(x=nested), *CHAT[1:]]:
        round = Trip(upstream).round
        assert (round.text, round.skipped) == ("Hello", 1)


def test_a_frame_torn_by_a_failure_does_not_mark_the_fallbacks_answer():
    got = Trip(sse(*CHAT)[:-30], fallbacks=[lambda: CHAT])
    assert (got.turn.text, got.turn.events) == ("Hello", [])


def test_a_skipped_frame_makes_only_the_calls_under_way_unrunnable(sdks):
    got = trip(
        call('{"n": 1}', "whole", id="a", index=0),
        call('{"n": 1', "holed", id="b", index=1),
        GARBAGE,
        call("0}", index=1),
        call('{"n": 2}', "later", id="c", index=2),
        chunk("tool_calls"),
    )
    assert got.calls[1] == ("holed", {"n": 10})
    assert got.runnable == ["whole", "later"]
    with sdks.stream("anthropic", got.body, helper=True) as stream:
        assert len(stream.get_final_message().content) == 3


def mutated(value, rng):
    """Return `value` with one thing, at any depth, replaced by junk."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.15:
        return rng.choice([None, 0, -1, 1.5, True, "", "x", "\ud83d", [], [1], {}, {"a": []}])
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = mutated(value[key], rng)
    return value


@pytest.mark.parametrize("case", provider_cases())
def test_junk_in_any_field_ends_the_turn_and_raises_only_our_errors(case):
    rng = random.Random(case.stem)
    payloads = list(map(json.loads, re.findall(rb"(?m)^data: ({.*)", case.read_bytes())))
    for _ in range(25):
        at = rng.choice([rng.randrange(len(payloads)), len(payloads) - 1])
        junk = mutated(payloads[at], rng)
        with suppress(UnsupportedFormat):
            turn = Trip(
                [*payloads[:at], junk if isinstance(junk, dict) else {}, *payloads[at + 1 :]]
            ).turn
            assert turn.status in ("completed", "failed")
            for format in FORMATS:
                json.dumps(to_messages(turn, format))


def test_a_surrogate_pair_split_across_frames_is_rejoined():
    halves = chunk(content="a\ud83d"), chunk(content="\ude00")
    arguments = call('{"e": "\ud83d', "f", id="a"), call('\ude00"}')
    got = trip(*halves, *arguments, DONE)
    assert (got.turn.text, got.calls) == ("a😀", [("f", {"e": "😀"})])


def test_the_upstream_is_closed_on_every_way_out(pub):
    for items, options in [
        (CHAT, {}),
        (CHAT[:1], {}),
        ([{"what": 1}], {}),
        (["text"], {}),
        (CHAT, {"format": "nope"}),
    ]:
        upstream = Closable(items)
        with suppress(EssesseyError):
            relay(pub, upstream, **options)
        assert upstream.closed
    pub.cancel()
    upstream = Closable(CHAT)
    with pytest.raises(TurnCancelled):
        relay(pub, upstream)
    assert upstream.closed


@pytest.mark.parametrize("filler", [b": keep-alive\n\n", {"choices": []}])
def test_a_cancel_stops_the_reading_even_when_nothing_is_being_published(pub, filler):
    def endless():
        yield filler
        pub.cancel()
        while True:
            yield filler

    upstream = Closable(endless())
    with pytest.raises(TurnCancelled):
        relay(pub, upstream)
    assert upstream.closed


def test_a_failure_to_close_does_not_cost_the_answer():
    upstream = Closable(CHAT)
    upstream.close = lambda: 1 / 0
    assert Trip(upstream).turn.status == "completed"


@pytest.mark.parametrize("error", [OSError, KeyError, TypeError, AttributeError, ProtocolError])
def test_a_sinks_own_exception_stops_the_relay(error):
    class Full:
        def emit(self, event):
            if event.event == "content_block_delta":
                raise error("full")

    upstream = Closable(CHAT)
    with pytest.raises(error, match="full"):
        relay(Publisher(Full()), upstream, fallbacks=[lambda: pytest.fail("tried")])
    assert upstream.closed and list(upstream.items) == CHAT[1:]


def test_a_stream_of_no_known_format_is_refused_without_reading_it_all(pub):
    with pytest.raises(UnsupportedFormat, match="anthropic, openai-chat"):
        relay(pub, iter(lambda: {"token": "x"}, None))
    for unknown in [{"token": "x"}], b'{"message": {"content": "x"}}\n' * 2, b"data: x\n\n":
        with pytest.raises(UnsupportedFormat, match="none of these"):
            relay(pub, unknown)
    with pytest.raises(UnsupportedFormat, match="'openai-chat', not 'gemini'"):
        relay(pub, CHAT, format="gemini")
    with pytest.raises(UnsupportedFormat, match="'openai' is not a format"):
        relay(pub, CHAT, format="openai")


def test_a_finished_response_is_refused_with_what_to_pass(pub):
    whole = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
    for upstream in (
        whole,
        [whole],
        json.dumps(whole).encode(),
        b'{"type": "message", "content": [], "usage": {}}',
        {"ResponseMetadata": {}, "output": {}, "usage": {}},
        anthropic.types.Message.construct(content=[]),
    ):
        with pytest.raises(NotAStream, match="stream=True"):
            relay(pub, upstream)


@pytest.mark.parametrize("upstream", ["data: {}", ["data: {}"], io.StringIO("data"), None, 5])
def test_text_and_other_things_are_refused_with_what_to_pass(pub, upstream):
    with pytest.raises(NotAStream, match="chunks as bytes"):
        relay(pub, upstream)


def test_the_sdks_stream_shows_its_end_marker_and_survives_a_bad_frame(sdks):
    body = sse(CHAT[0], GARBAGE, CHAT[1])
    assert Trip(sdks.stream("openai-chat", body + DONE)).turn.stop_reason == "end_turn"
    assert Trip(sdks.stream("openai-chat", body)).turn.status == "failed"


def test_an_entered_helper_still_has_its_final_message(pub, sdks):
    with sdks.stream("anthropic", sse(*HELLO["anthropic"]), helper=True) as stream:
        assert relay(pub, stream).text == stream.get_final_text() == "Hello"
    with sdks.stream("openai-chat", sse(*CHAT, DONE), helper=True) as stream:
        assert relay(pub, stream).text == stream.get_final_completion().choices[0].message.content


@pytest.mark.parametrize("format", ["openai-chat", "anthropic"])
def test_a_helpers_own_events_are_not_published_twice(sdks, format):
    with sdks.stream(format, sse(*HELLO[format]), helper=True) as stream:
        assert Trip(iter(stream)).turn.text == "Hello"


def test_a_stream_that_was_begun_goes_on_from_where_it_is(sdks):
    stream = sdks.stream("openai-chat", sse(*CHAT))
    next(stream)
    assert Trip(stream).turn.text == "lo"


def test_a_tracers_wrapper_sees_every_chunk(sdks):
    class Traced:
        def __init__(self, stream):
            self.response, self.stream, self.seen = stream.response, stream, 0

        def __iter__(self):
            for each in self.stream:
                self.seen += 1
                yield each

    traced = Traced(sdks.stream("openai-chat", sse(*CHAT)))
    assert (Trip(traced).turn.text, traced.seen) == ("Hello", 3)


def test_no_sdk_is_imported():
    code = "import sys, essessey_sync.providers; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    sdks = "openai anthropic google.genai httpx pydantic boto3 litellm agents pydantic_ai mcp"
    assert not set(sdks.split()) & set(loaded)


def test_swapped_arguments_are_named(pub):
    with pytest.raises(TypeError, match="publisher first"):
        relay([chunk("stop")], pub)


def test_a_failed_relay_does_not_retract_the_blocks_of_one_that_runs_beside_it(pub):
    failing, other = Attempt(pub), Attempt(pub)
    for attempt, text in (failing, "Lost."), (other, "Kept."):
        attempt.begin()
        attempt.feed(chunk(content=text))
    failing.fail(UpstreamError("cut off"))
    other.feed(chunk("stop"))
    other.finish()
    relay(pub, [chunk("stop", content=" Again.")])
    assert pub.snapshot().text == "Kept. Again."
