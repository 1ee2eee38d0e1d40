"""Bodies that bend the SSE format."""

import json
import random

import pytest

from essessey_sync import Event
from essessey_sync.providers.body import BodyParser, body_events

FRAMES = [{"n": 1, "list": [{"a": "}"}]}, {"n": 2}, {"n": 3}]
LINES = [json.dumps(frame) for frame in FRAMES]
PRETTY = [json.dumps(frame, indent=1) for frame in FRAMES]
BODIES = {
    "SSE": "".join(f"data: {line}\n\n" for line in LINES),
    "no blank lines": "\n".join(f"data: {line}" for line in LINES),
    "named, with no blank lines": "".join(f"event: e\ndata: {line}\n" for line in LINES),
    "several data lines": "".join("data: " + p.replace("\n", "\ndata: ") + "\n\n" for p in PRETTY),
    "JSON lines": "\n".join(LINES),
    "JSON lines from Windows": "\ufeff" + "\r\n".join(LINES) + "\r\n",
    "an array": json.dumps(FRAMES),
    "an array of lines": "[\n" + ",\n".join(LINES) + "\n]",
    "an indented array": "[" + "\n,\r\n".join(PRETTY) + "\n]",
    "after a banner": "HTTP/1.1 200 OK\nServer: x\n\n" + "\n".join(LINES),
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_each_framing_gives_the_same_frames_wherever_it_is_cut(body):
    data, rng = body.encode(), random.Random(body)
    for size in (1, len(data), *rng.sample(range(2, len(data)), 10)):
        chunks = (data[at : at + size] for at in range(0, len(data), size))
        assert [event.json() for event in body_events(chunks)] == FRAMES


def test_frames_without_blank_lines_keep_their_names_and_ids():
    body = b'id: 1\nevent: a\ndata: {"n": 1}\nid: 2\nevent: b\ndata: 2\nid: 3\ndata: [DONE]\n'
    assert list(body_events([body])) == [
        Event("a", b'{"n": 1}', "1"),
        Event("b", b"2", "2"),
        Event("message", b"[DONE]", "3"),
    ]


@pytest.mark.parametrize(("prefix", "given"), [(b"", 3), (b"data: ", 2)])
def test_a_frame_does_not_wait_for_the_end_of_the_body(prefix, given):
    body = b"".join(prefix + line.encode() + b"\n" for line in LINES)
    assert len(BodyParser().feed(body)) == given


@pytest.mark.parametrize("prefix", [b"", b"data: "])
@pytest.mark.parametrize("damaged", [b'{"text": "no', b't go"}'])
def test_a_damaged_line_is_given_and_costs_no_other_frame(prefix, damaged):
    lines = [b"{}", damaged, b'{"n": 2}', b"[DONE]"]
    body = b"\n".join(prefix + line for line in lines)
    assert [event.data.strip() for event in body_events([body])] == lines


@pytest.mark.parametrize("gap", [b"\n", b"\n\n"])
@pytest.mark.parametrize("error", [b'error: {"code": 500}', b"error: full", b"event: error"])
def test_an_error_field_is_an_error_event_in_its_place(error, gap):
    body = b"data: {}" + gap + error + b"\n\ndata: [DONE]\n\n"
    assert "error" in [event.event for event in body_events([body])][:-1]
