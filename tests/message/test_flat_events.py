import pytest

from essessey_sync import (
    Event,
    StreamClosedBeforeTerminal,
    StreamEvent,
    TurnFailed,
    Usage,
    stream_events,
)
from essessey_sync.sse import SSESource
from tests.message.events import (
    HELLO,
    arguments,
    block,
    call,
    ending,
    error,
    failing_after,
    start,
    stop,
    text,
)
from tests.support.corpus import expected, provider_cases
from tests.support.turns import published, rich_turn


def test_a_turn_comes_flat_with_each_call_once_and_done_last():
    events = published(rich_turn)
    flat = list(stream_events(events))
    assert [(e.type, e.text or (e.tool_call and e.tool_call.input)) for e in flat] == [
        ("thinking_delta", "Need the "),
        ("thinking_delta", "weather."),
        ("text_delta", "Checking "),
        ("text_delta", "both 🌦\u2028\n"),
        ("tool_call", {"city": "Oslo"}),
        ("tool_call", {"city": "Paris"}),
        ("text_delta", "Oslo has 4 °C."),
        ("done", None),
    ]
    assert flat[0] == StreamEvent("thinking_delta", "Need the ", raw=events[3].json())
    assert flat[4].raw == {"type": "content_block_stop", "index": 3}
    assert flat[-1] == StreamEvent("done", "", None, Usage(12, 40), "end_turn", events[-1].json())


@pytest.mark.parametrize("case", provider_cases("anthropic"))
def test_anthropics_own_stream_comes_flat(case):
    flat, want = list(stream_events(SSESource(case.read_bytes()))), expected(case)
    assert "".join(e.text for e in flat if e.type == "text_delta") == want["text"]
    assert [e.tool_call.id for e in flat if e.tool_call] == [c["id"] for c in want["tool_calls"]]


def test_frames_that_do_not_parse_are_skipped_and_carried_text_is_not():
    bad = Event("content_block_delta", b"{")
    *deltas, done = stream_events(
        [start(), block(0, "text", text="a"), bad, text(0, "b"), *ending()]
    )
    assert [delta.text for delta in deltas] == ["a", "b"]
    assert (done.type, done.usage) == ("done", None)


@pytest.mark.parametrize("rest", [[], [Event("content_block_delta", b"?"), arguments(0, "}")]])
def test_a_call_whose_json_is_not_whole_never_comes(rest):
    events = [start(), call(0), arguments(0, '{"a": 1'), *rest, stop(0), *ending("max_tokens")]
    assert [event.type for event in stream_events(events)] == ["done"]


@pytest.mark.parametrize(
    ("source", "raised", "cause"),
    [
        ([*HELLO, error()], TurnFailed, "Overloaded"),
        (HELLO, StreamClosedBeforeTerminal, "whole turn"),
        ([*HELLO[1:], *ending()], StreamClosedBeforeTerminal, "whole turn"),
        (failing_after(HELLO), StreamClosedBeforeTerminal, "reset by peer"),
    ],
)
def test_a_failed_or_cut_off_turn_raises_in_place_of_done(source, raised, cause):
    flat = stream_events(source)
    assert next(flat).text == "Hello"
    with pytest.raises(raised, match=cause) as caught:
        next(flat)
    assert caught.value.partial.text == "Hello"
