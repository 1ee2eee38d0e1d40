"""Seeded random turns: whatever a host sends, the next request is one that every host accepts."""

import copy
import json
import random

import pytest

from essessey_sync import InMemorySink, ParsedStream, Publisher, reassemble
from essessey_sync.providers import FORMATS, relay, run_tools, to_messages
from essessey_sync.providers.fields import MalformedFrame
from essessey_sync.providers.formats import format_named
from essessey_sync.providers.round_writer import RoundWriter
from tests.providers.random_rounds import NAMES, random_round
from tests.providers.request_rules import check

TARGETS = [
    *((format, "") for format in FORMATS),
    ("openai-chat", "mistral-large-latest"),
    ("openai-chat", "deepseek-chat"),
]


def check_everywhere(turn):
    saved = ParsedStream.from_dict(json.loads(json.dumps(turn.to_dict())))
    for format, model in TARGETS:
        messages = to_messages(saved, format, model=model)
        check(format, messages, ended=turn.status != "streaming", model=model)


def endings(events):
    """Yield the turn as it is when stopped, failed or cut off after each of its events."""
    opened = set()
    for at, event in enumerate(events, 1):
        if event.event == "content_block_start":
            opened.add(event.json()["index"])
        elif event.event == "content_block_stop":
            opened.remove(event.json()["index"])
        stop = [
            *(("content_block_stop", {"index": index}) for index in opened),
            ("message_delta", {"delta": {"stop_reason": "cancelled"}}),
            ("message_stop", {}),
        ]
        for ending in stop, [("error", {})]:
            last = (type(event)(name, json.dumps(data).encode()) for name, data in ending)
            yield reassemble([*events[:at], *last])


@pytest.mark.parametrize("first", FORMATS)
def test_a_turn_stopped_or_failed_after_any_event_makes_a_valid_request_in_every_format(first):
    rng = random.Random(first)
    tools = {
        name: lambda result=result, **_: result for name, result in zip(NAMES, " ab", strict=False)
    }
    for _ in range(25):
        sink = InMemorySink()
        with Publisher(sink) as pub:
            pub.eager = True
            for format in first, rng.choice([first, rng.choice(FORMATS)]):
                again = run_tools(pub, relay(pub, random_round(rng, format)), tools)
                check_everywhere(pub.snapshot())
                if not again and rng.random() < 0.7:
                    break
            if rng.random() < 0.2:
                pub.open_block({"type": "chart", "points": [1]}).close()
        for turn in endings(sink.events):
            check_everywhere(turn)


def places(value):
    """Yield each container in `value` with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("format", FORMATS)
def test_a_field_of_the_wrong_kind_raises_nothing_but_malformed_frame(format):
    rng = random.Random(format)
    refused = 0
    for _ in range(1200):
        frames = copy.deepcopy(random_round(rng, format))
        container, key = rng.choice([*places(rng.choice(frames))])
        container[key] = rng.choice([None, 7, True, "x", [], [7], [{}], {}, {"x": [7]}])
        pub = Publisher(InMemorySink())
        translator = format_named(format).translator(RoundWriter(pub, format))
        for frame in frames:
            try:
                translator.feed(frame)
            except MalformedFrame:
                refused += 1
                translator.writer.lose_frame()
        if (stop_reason := translator.conclude()) != "error":
            translator.writer.finish(stop_reason)
        for target in FORMATS:
            to_messages(pub.snapshot(), target)
    assert refused > 50
