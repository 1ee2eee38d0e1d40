"""A shortcut gives what the general way gives, for usual frames and for those near them."""

import copy
import random
from itertools import count

import pytest

from essessey_sync import InMemorySink, Publisher, UpstreamError
from essessey_sync.providers import relay, round_reader, round_writer
from essessey_sync.providers.shortcuts import Shortcut
from tests.providers.hosts import DONE, chunk, message, sse, text_block
from tests.providers.loopback import responses_answer
from tests.support.corpus import provider_cases

WORDS = ["a", " é", "", "\n", "<think>", "</think>", "\ud83d", "\ude00", "x" * 6000]
FIELDS = ["index", "type", "text", "content", "role", "error", "usage", "finish_reason", "item_id"]
FIELDS += ["reasoning", "refusal", "tool_calls", "output_index", "object", "thinking", "other"]
VALUES = [None, 0, 1, True, "", "text_delta", "thinking_delta", "error", [], {"a": 1}]
DAMAGE = [b"\r", b"\n", b"\n\n", b"\xff", b"\0", b" ", b": note\n", b"id: 1\n", b"[" * 70]


def chat(words):
    return [*(chunk(content=word) for word in words), chunk("stop"), DONE]


def messages(words):
    thoughts = [{"type": "thinking_delta", "thinking": word} for word in words[:6]]
    return message([{"type": "thinking", "thinking": ""}, *thoughts], text_block(*words))


def responses(words):
    first, second, delta, _, *rest = responses_answer("abc")
    return [first, second, *(delta | {"delta": word} for word in words), *rest]


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from objects_in(inner)


def bent(frame, chance):
    if isinstance(frame, dict) and chance.random() < 0.2:
        frame = copy.deepcopy(frame)
        fields = chance.choice(list(objects_in(frame)))
        fields[chance.choice([*fields, *FIELDS])] = chance.choice(VALUES)
    data = sse(frame)
    if chance.random() < 0.06:
        at = chance.choice([0, len(data) - 2, len(data) - 1, chance.randrange(len(data))])
        data = data[:at] + chance.choice(DAMAGE) + data[at:]
    return data


def outcome(chunks):
    sink = InMemorySink()
    try:
        result = relay(Publisher(sink, stream_id="s", message_id="m", epoch="e"), chunks)
    except UpstreamError as failure:
        result = str(failure), failure.partial
    except TypeError as failure:
        result = str(failure)
    return result, sink.events


@pytest.fixture
def bytes_spared(monkeypatch):
    """Returns a function that checks that both ways agree, and returns what shortcuts took."""
    take, taken, ids = Shortcut.take, [], None

    def counting(shortcut, data):
        rest = take(shortcut, data)
        taken.append(len(data) - len(rest))
        return rest

    def compare(chunks):
        nonlocal ids
        taken.clear()
        ids = count()
        found = outcome(chunks)
        with monkeypatch.context() as patch:
            ids = count()
            patch.setattr(round_reader, "_MAX_MISSES", 0)
            assert outcome(chunks) == found
        return sum(taken)

    monkeypatch.setattr(Shortcut, "take", counting)
    monkeypatch.setattr(round_writer, "mint_call_id", lambda: f"minted{next(ids)}")
    return compare


@pytest.mark.parametrize("answer", [chat, messages, responses])
def test_both_ways_agree_on_bent_frames_however_they_are_cut(answer, bytes_spared):
    spared = total = 0
    for chance in map(random.Random, range(300)):
        words = chance.choices(WORDS, [30, 10, 2, 2, 1, 1, 1, 1, 0.1], k=16)
        chunks = [b""]
        for frame in answer(words):
            data = bent(frame, chance)
            cut = chance.choice([0, 0, 0, 0, len(data), chance.randrange(len(data))])
            chunks[-1:] = [chunks[-1] + data[:cut], data[cut:]]
        spared += bytes_spared(chunks)
        total += sum(map(len, chunks))
    assert spared > total / 10


@pytest.mark.parametrize("case", provider_cases())
def test_both_ways_agree_on_recordings(case, bytes_spared):
    bytes_spared([frame + b"\n\n" for frame in case.read_bytes().split(b"\n\n")])
