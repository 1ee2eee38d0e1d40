import base64
import json
import random

import pytest

from essessey_sync import Usage
from essessey_sync.providers import relay, to_messages
from tests.providers.hosts import DONE, call, chunk, trip

A, B = '{"n": 1}', '{"n": 2}'
ONE = [("f", {"n": 1})]
TWO = [("f", {"n": 1}), ("g", {"n": 2})]
TWICE = [("f", {"n": 1}), ("f", {"n": 2})]


def halves(arguments, name, first, later):
    return [call(arguments[:3], name, **first), call(arguments[3:], **later)]


CALLS = {
    "no index": ([*halves(A, "f", {"id": "a"}, {}), *halves(B, "g", {"id": "b"}, {})], TWO),
    "index always 0": (
        [
            *halves(A, "f", {"id": "a", "index": 0}, {"index": 0}),
            *halves(B, "g", {"id": "b", "index": 0}, {"index": 0}),
        ],
        TWO,
    ),
    "index from 1, interleaved": (
        [
            call("", "f", id="a", index=1),
            call("", "g", id="b", index=2),
            call(A, index=1),
            call(B, index=2),
        ],
        TWO,
    ),
    "interleaved by id alone": (
        [call("", "f", id="a"), call("", "g", id="b"), call(A, id="a"), call(B, id="b")],
        TWO,
    ),
    "index only on later deltas": (halves(A, "f", {"id": "a"}, {"index": 0}), ONE),
    "id and name repeated": ([call(A[:3], "f", id="a"), call(A[3:], "f", id="a")], ONE),
    "name repeated with no id": ([call(A[:3], "f", index=0), call(A[3:], "f", index=0)], ONE),
    "id and name empty later": ([call(A[:3], "f", id="a"), call(A[3:], "", id="")], ONE),
    "no ids": ([call(A, "f", index=0), call(B, "f", index=1)], TWICE),
    "no ids, index always 0": ([call(A, "f", index=0), call(B, "g", index=0)], TWO),
    "no ids, the same call twice": ([call(A, "f", index=0), call(A, "f", index=0)], ONE * 2),
    "no ids, names apart": ([call("", "f"), call(A), call("", "f"), call(B)], TWICE),
    "one id for all": ([call(A, "f", id="x", index=0), call(B, "f", id="x", index=1)], TWICE),
    "a fresh id on each fragment": (
        [
            call("", "f", id="a", index=0),
            call(A[:3], id="b", index=0),
            call(A[3:], id="c", index=0),
            call("", id="d", index=0),
        ],
        ONE,
    ),
    "the name comes late": ([call(A[:3], id="a", index=0), call(A[3:], "f", index=0)], ONE),
    "arguments sent again": ([*halves(A, "f", {"id": "a"}, {}), call(A, "f", id="a")], ONE),
    "a placeholder first": ([call("{}", "f", id="a"), call(A)], ONE),
    "a nested object alone": (
        [call('{"n": ', "f", id="a"), call("{}"), call("}")],
        [("f", {"n": {}})],
    ),
    "arguments as a value": ([call({"n": 1}, "f", id="a")], ONE),
    "null arguments": ([call(None, "f", id=7)], [("f", {})]),
    "an empty delta": ([call(index=0), call(A, "f", id="a", index=0), call(index=1)], ONE),
    "several in one chunk": (
        [chunk(tool_calls=[{"function": {"name": "f", "arguments": each}} for each in (A, B)])],
        TWICE,
    ),
    "the older function_call": (
        [chunk(function_call={"name": "f"}), chunk(function_call={"arguments": A})],
        ONE,
    ),
    "a name in fragments": (
        [call("", "ti", id="a", index=0), call("", "de", index=0), call(A, index=0)],
        [("tide", {"n": 1})],
    ),
    "a name that grows": (
        [call("", "ti", id="a", index=0), call("", "tide", id="a", index=0)],
        [("tide", {})],
    ),
    "two names in fragments, interleaved": (
        [
            *(call("", "x", id=id, index=index) for index, id in enumerate("ab")),
            *(call("", name, index=index) for index, name in enumerate("fg")),
            call(B, index=1),
            call(A, index=0),
        ],
        [("xf", {"n": 1}), ("xg", {"n": 2})],
    ),
    "everything so far in each delta": (
        [call(A[:end], "f", id="a", index=0) for end in (1, 3, 3, 6, 8, 8)],
        ONE,
    ),
    "deltas that stop short, then all": ([call(A[:3], "f", id="a"), call(A[3:5]), call(A)], ONE),
    "sent again with other spacing": ([call(A, "f", id="a"), call('{"n":1}')], ONE),
    "sent again in fragments": (halves(A, "f", {"id": "a"}, {}) * 2, ONE),
    "sent again with the name and no id": ([call(A, "f", id="a"), call(A, "f")], ONE),
    "sent again at another index": ([call(A, "f", id="a", index=n) for n in range(3)], ONE),
    "its arguments at another index": (
        [call("", "f", id="a", index=0), call(A, "f", id="a", index=1)],
        ONE,
    ),
    "its name again at another index": (
        [call(A, "f", id="a", index=0), call("", "f", id="a", index=1)],
        ONE,
    ),
    "a placeholder last": ([call(A, "f", id="a"), call("{}")], ONE),
    "the same request under two ids": ([call(A, "f", id="a"), call(A, "f", id="b")], ONE * 2),
    "a finish reason in between": ([call(A[:3], "f", id="a"), chunk("stop"), call(A[3:])], ONE),
}


@pytest.mark.parametrize(("frames", "calls"), CALLS.values(), ids=CALLS)
def test_tool_deltas_reach_the_right_call(frames, calls):
    got = trip(*frames, chunk("stop"))
    assert got.calls == calls
    assert got.runnable == [name for name, _ in calls]
    assert len({call.id for call in got.turn.tool_calls if call.id}) == len(calls)


@pytest.mark.parametrize("repeated", [{}, {"name": "f", "id": "a"}], ids=["bare", "named"])
def test_good_arguments_are_never_altered_however_they_are_cut(repeated):
    rng = random.Random(0)
    for _ in range(400):
        value = rng.choice([{}, '}{"\\', 1])
        for _ in range(rng.randint(1, 3)):  # Nested like this, a fragment can look like a repeat.
            value = {"a": value}
        text = json.dumps(value)
        cuts = sorted(rng.sample(range(1, len(text)), rng.randint(0, 4)))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        frames = [call(piece, index=0, **repeated) for piece in pieces]
        got = trip(call("", "f", id="a", index=0), *frames, chunk("tool_calls"))
        assert [each.arguments for each in got.turn.runnable_tool_calls] == [text]


def test_arguments_are_published_as_they_come(pub):
    def upstream():
        yield from (call("", "f", id="a"), call(A[:3]))
        assert [(c.name, c.arguments) for c in pub.snapshot().tool_calls] == [("f", A[:3])]
        yield from (call(A[3:]), chunk("tool_calls"))

    assert relay(pub, upstream()).runnable_tool_calls[0].input == {"n": 1}


def test_a_custom_tools_text_is_its_input_argument_and_goes_back_as_text():
    first = {"index": 0, "id": "a", "type": "custom", "custom": {"name": "sql", "input": 'SAY "'}}
    later = {"index": 0, "custom": {"input": "é\n"}}
    got = trip(chunk(tool_calls=[first]), chunk("tool_calls", tool_calls=[later]))
    assert (got.calls, got.runnable) == ([("sql", {"input": 'SAY "é\n'})], ["sql"])
    sent = to_messages(got.turn, "openai-chat")[0]["tool_calls"][0]
    assert sent["custom"] == {"name": "sql", "input": 'SAY "é\n'}


def test_an_id_used_again_in_a_later_round_is_replaced(pub):
    frames = [call(A[:3], "f", id="call_0"), call(A[3:], id="call_0"), chunk("tool_calls")]
    first, second = (relay(pub, frames).runnable_tool_calls[0] for _ in range(2))
    assert first.id == "call_0" != second.id
    assert second.input == {"n": 1}


@pytest.mark.parametrize("fragments", [['{"n": '], [A, B], ["[1]"], ["nope"]])
def test_bad_arguments_are_kept_as_sent_and_never_run(fragments):
    got = trip(call("", "f", id="a"), *map(call, fragments), chunk("tool_calls"))
    assert [call.arguments for call in got.turn.tool_calls] == ["".join(fragments)]
    assert got.calls != [("f", {})] and got.runnable == []


def test_a_call_that_never_gets_a_name_is_not_runnable():
    got = trip(call(A, index=0), chunk("tool_calls"))
    assert (got.calls, got.runnable) == ([("", {"n": 1})], [])


@pytest.mark.parametrize(
    ("reasons", "stop_reason"),
    [
        (["length"], "max_tokens"),
        (["length", "stop"], "max_tokens"),
        (["content_filter"], "refusal"),
        (["something new"], "tool_use"),
        (["error"], None),
        ([""], None),
    ],
)
def test_the_finish_reason_decides_whether_calls_run(reasons, stop_reason):
    got = trip(call(A, "f", id="a"), *map(chunk, reasons))
    assert got.turn.stop_reason == stop_reason
    assert got.runnable == (["f"] if stop_reason == "tool_use" else [])


@pytest.mark.parametrize(
    "native",
    [
        {"native_finish_reason": "MALFORMED_FUNCTION_CALL"},
        {"provider_specific_fields": {"native_finish_reason": "network_error"}},
    ],
)
def test_a_failure_that_a_gateway_calls_stop_is_a_failure(native):
    got = trip(chunk(content="A"), {"choices": [{"finish_reason": "stop", **native}]})
    assert got.turn.status == "failed"


@pytest.mark.parametrize(
    ("content", "thinking", "text"),
    [
        ("<think>a < b</think>\n\nYes", "a < b", "Yes"),
        (
            " <thinking>a</think></thinking>Yes <think>b</think>",
            "a</think>",
            "Yes <think>b</think>",
        ),
        ("<think></think>\n", "", ""),
        ("<think>never closed</thi", "never closed</thi", ""),
        ("Use <think>a</think>", "", "Use <think>a</think>"),
        ("\n<thinker>", "", "\n<thinker>"),
        ("<thi", "", "<thi"),
        (" " * 70 + "<think>", "", " " * 70 + "<think>"),
    ],
)
def test_a_leading_section_in_think_tags_is_thinking_however_it_is_cut(content, thinking, text):
    for pieces in content, *([content[:at], content[at:]] for at in range(len(content))):
        got = trip(*(chunk(content=piece) for piece in pieces), chunk("stop"))
        assert (got.turn.thinking, got.turn.text) == (thinking, text)


def test_text_that_was_held_as_a_possible_tag_keeps_its_place_and_survives_a_failure():
    got = trip(chunk(content="<"), call(A, "f", id="a"), chunk("stop"))
    assert [block["type"] for block in got.turn.blocks] == ["text", "tool_use"]
    assert trip(chunk(content="<")).turn.text == "<"


@pytest.mark.parametrize("field", ["images", "content"])
def test_an_image_is_kept_and_goes_out_in_pieces(field):
    url = "data:image/png;base64," + "A" * 200_000
    got = trip(chunk(**{field: [{"type": "image_url", "image_url": {"url": url}}]}), DONE)
    assert [(block["type"], block["url"]) for block in got.turn.blocks] == [("image_url", url)]
    assert max(len(event.data) for event in got.events) < 65536


def test_audio_is_joined_and_its_transcript_is_the_text():
    sounds = [b"a", b"bcde", b"fg"]
    parts = [{"id": "au", "data": base64.b64encode(s).decode(), "transcript": "Hi"} for s in sounds]
    got = trip(*(chunk(audio=part) for part in parts), chunk(audio={"expires_at": 1}), DONE)
    audio, text = got.turn.blocks
    assert (audio["id"], base64.b64decode(audio["data"])) == ("au", b"abcdefg")
    assert text["text"] == "HiHiHi"


def test_a_hosts_own_objects_are_kept_once_and_its_labels_are_not():
    ran = {"type": "search", "output": "Rain"}
    extras = {"executed_tools": [ran], "channel": "final", "graph_data": {"sources": None}}
    got = trip(chunk(content="A", **extras), chunk("stop", content="B", **extras))
    text, kept = got.turn.blocks
    assert text["text"] == "AB"
    assert (kept["type"], kept["kind"], kept["output"]) == ("executed_tools", "search", "Rain")


def detail(text):
    return [{"type": "reasoning.text", "text": text}]


@pytest.mark.parametrize(
    "frames",
    [
        [chunk(reasoning_content="Hm"), chunk(reasoning_content="m", content="Yes")],
        [chunk(reasoning_text="Hmm"), chunk(content="Yes", reasoning_text="")],
        [chunk(reasoning="Hmm", reasoning_content="Hmm", reasoning_details=detail("Hmm"))],
        [chunk(reasoning="Hm"), chunk(reasoning="m"), chunk(reasoning_details=detail("Hmm"))],
        [chunk(reasoning_details=[{"type": "reasoning.summary", "summary": "Hmm"}])],
        [chunk(reasoning="H"), chunk(reasoning="m"), chunk(reasoning="m")],
        [chunk(content=[{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm"}]}])],
    ],
)
def test_reasoning_counts_once_wherever_it_is_put(frames):
    got = trip(*frames, chunk(content=[{"type": "text", "text": "."}, {"type": "image"}]), DONE)
    assert [block["type"] for block in got.turn.blocks] == ["thinking", "text"]
    assert got.turn.thinking == "Hmm"
    assert got.turn.text in ("Yes.", ".")


def test_a_refusal_is_text_with_its_own_stop_reason():
    got = trip(chunk(refusal="No."), chunk("stop"))
    assert (got.turn.text, got.turn.stop_reason) == ("No.", "refusal")


def test_only_choice_0_is_relayed():
    other = {"index": 1, "delta": {"content": "B"}, "finish_reason": "stop"}
    got = trip({"choices": []}, {"choices": [other, *chunk(content="A")["choices"]]})
    assert (got.turn.text, got.turn.status) == ("A", "failed")


def test_annotations_become_citations():
    note = {"type": "url_citation", "url_citation": {"url": "u"}}
    got = trip(chunk(content="A", annotations=[note]), chunk("stop") | {"citations": ["v"]})
    assert [citation["url"] for citation in got.turn.blocks[0]["citations"]] == ["u", "v"]


def counts(prompt, completion, **more):
    return {"prompt_tokens": prompt, "completion_tokens": completion, **more}


@pytest.mark.parametrize(
    ("last", "usage"),
    [
        ({"usage": counts(9, 4)}, Usage(9, 4)),
        ({"x_groq": {"usage": counts(9, 4)}}, Usage(9, 4)),
        ({"choices": [{"finish_reason": "stop", "usage": counts(9, 4)}]}, Usage(9, 4)),
        ({"usage": counts(None, None)}, Usage(1, 1)),
        ({"usage": counts(9, 4, total_tokens=20)}, Usage(9, 11)),
        ({"usage": counts(9, 4, prompt_cache_hit_tokens=6)}, Usage(3, 4, 6)),
        ({"usage": counts(2, 4, cache_read_input_tokens=6, total_tokens=12)}, Usage(2, 4, 6)),
        (
            {"usage": counts(9, 4, prompt_tokens_details={"cache_write_tokens": 5})},
            Usage(4, 4, 0, 5),
        ),
    ],
)
def test_the_last_usage_wins_and_has_one_meaning(last, usage):
    assert trip(chunk(content="A") | {"usage": counts(1, 1)}, last, DONE).turn.usage == usage


def test_usage_never_means_done():
    got = trip(chunk(content="A"), {"choices": [], "usage": counts(9, 4)})
    assert (got.turn.status, got.turn.usage) == ("failed", Usage(9, 4))
