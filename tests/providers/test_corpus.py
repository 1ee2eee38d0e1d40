"""Recordings from real hosts."""

import json
import random
import re

import anthropic
import pytest

from tests.providers.hosts import GARBAGE, Trip
from tests.support.corpus import expected, provider_cases, totals

pytestmark = pytest.mark.parametrize("case", provider_cases())

ENDING = re.compile(
    rb'"(finish_reason|stop_reason|finishReason|blockReason)": ?"[^"]'
    rb'|\[DONE\]|"message_stop"|"response\.(completed|incomplete|failed)"'
)


def check(trip, case):
    want = expected(case)
    for got in (trip.turn, trip.round):
        assert got.text == want["text"]
        assert got.thinking == want["thinking"]
        assert got.status == ("failed" if want["error"] else "completed")
        assert got.stop_reason == (None if want["error"] else want["stop_reason"] or "end_turn")
        assert len(got.tool_calls) == len(want["tool_calls"])
        for call, wanted in zip(got.tool_calls, want["tool_calls"], strict=True):
            assert (call.name, call.input) == (wanted["name"], wanted["input"])
            assert call.id and call.id == (wanted["id"] or call.id)
        assert got.runnable_tool_calls == (got.tool_calls if got.stop_reason == "tool_use" else [])
        assert totals(got.usage) == want["total_usage"]
        assert got.skipped == 0
    assert bool(trip.failure and trip.failure.error) == want["error"]
    assert trip.round.provider_stop == want["provider_stop"]


def test_raw_bytes_give_the_expected_values_wherever_the_chunks_are_cut(case):
    body = case.read_bytes()
    cuts = sorted(random.Random(case.stem).sample(range(len(body)), 30))
    check(Trip(body[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)), case)
    check(Trip(case.open("rb"), format=case.parent.name), case)


@pytest.mark.parametrize("helper", [False, True], ids=["create", "helper"])
def test_the_official_sdks_stream_gives_the_expected_values(case, sdks, helper):
    check(Trip(sdks.stream(case.parent.name, case.read_bytes(), helper=helper)), case)


def test_the_sdks_own_chunk_objects_give_the_expected_values(case, sdks):
    want = expected(case)
    trip = Trip(each for each in sdks.stream(case.parent.name, case.read_bytes()))
    if want["error"] or want["provider_stop"] is None:  # The SDK hides `[DONE]` and error chunks.
        assert trip.turn.status == "failed"
        assert (trip.turn.text, trip.turn.thinking) == (want["text"], want["thinking"])
    else:
        check(trip, case)


def test_a_body_cut_before_its_ending_fails_the_turn_and_offers_no_call(case):
    body = case.read_bytes()
    ending = ENDING.search(body)
    limit = ending.start() if ending else len(body)
    between_frames = [found.end() for found in re.finditer(rb"\n\r?\n", body[:limit])]
    anywhere = random.Random(case.stem).sample(range(limit), 5)
    for cut in {0, limit, *between_frames[:3], *between_frames[-5:], *anywhere}:
        trip = Trip([body[:cut]])
        assert trip.failure and trip.turn.status == "failed", cut
        assert trip.runnable == []
        assert expected(case)["text"].startswith(trip.turn.text)


def test_a_lost_frame_never_leaves_a_wrong_call_runnable(case):
    right = [(call["name"], call["input"]) for call in expected(case)["tool_calls"]]
    frames = re.split(rb"(?<=\n\n)|(?<=\n\r\n)", case.read_bytes())
    for lost in range(len(frames))[-40 if right else -4 :]:
        trip = Trip([*frames[:lost], GARBAGE, *frames[lost + 1 :]])
        for call in trip.turn.runnable_tool_calls:
            assert (call.name, call.input) in right, lost


def test_the_anthropic_sdk_reads_what_we_publish(case, sdks):
    want = expected(case)
    with sdks.stream("anthropic", Trip(case.read_bytes()).body, helper=True) as stream:
        if want["error"]:
            with pytest.raises(anthropic.APIStatusError, match="upstream_error"):
                stream.until_done()
            so_far = stream.current_message_snapshot.content
            assert "".join(block.text for block in so_far if block.type == "text") == want["text"]
            return
        final = stream.get_final_message()

    def of(kind):
        return [block for block in final.content if block.type == kind]

    assert "".join(block.text for block in of("text")) == want["text"]
    assert "".join(block.thinking for block in of("thinking")) == want["thinking"]
    assert json.dumps([[block.name, block.input] for block in of("tool_use")], sort_keys=True) == (
        json.dumps([[call["name"], call["input"]] for call in want["tool_calls"]], sort_keys=True)
    )
    assert final.stop_reason == (want["stop_reason"] or "end_turn")
