import io
import random
import re

import pytest

from essessey_sync import Event, pipe
from essessey_sync.sse import SSESink, SSESource, frame, frame_comment, frame_retry
from tests.support.waiting import in_thread


@pytest.mark.parametrize(
    ("event", "framed"),
    [
        (Event("e", b"{}", "7"), b"id: 7\nevent: e\ndata: {}\n\n"),
        (Event("e", b"{}"), b"event: e\ndata: {}\n\n"),
        (Event("", b"", ""), b"id: \ndata: \n\n"),
        (Event("", b"a\r\n\nid: 9\rb"), b"data: a\ndata: \ndata: id: 9\ndata: b\n\n"),
    ],
)
def test_a_frame_has_the_id_the_name_and_a_data_line_for_each_payload_line(event, framed):
    assert frame(event) == framed


@pytest.mark.parametrize("char", "\r\n\0")
def test_a_name_or_an_id_cannot_forge_a_field(char):
    for event in Event(f"a{char}", b""), Event(f"a{char}", b"", "1"), Event("a", b"", f"1{char}"):
        with pytest.raises(ValueError, match="CR, LF or NUL"):
            frame(event)


def test_a_comment_cannot_forge_an_event_and_has_no_blank_line_after_it():
    assert frame_comment("a\n\ndata: b\r") == b": a\n: \n: data: b\n: \n"


def test_a_retry_time_is_in_milliseconds_and_must_be_a_real_wait():
    assert frame_retry(1.5) == b"retry: 1500\n"
    for seconds in -1, float("inf"), float("nan"):
        with pytest.raises(ValueError, match="seconds"):
            frame_retry(seconds)


@pytest.mark.parametrize("seed", range(20))
def test_any_events_survive_framing_and_parsing(seed):
    rng = random.Random(seed)
    inline = [" ", ":", "a", "data: ", "id", "é", "🙂", "\u2028", "\x85", "\ufeff", "\t", "\x0b"]

    def text(pieces):
        return "".join(rng.choices(pieces, k=rng.randrange(5)))

    sent, expected, last_id = b"", [], None
    for _ in range(100):
        name, data = text(inline), text([*inline, "\n", "\r", "\r\n", "\0"]).encode()
        id = rng.choice([None, text(inline)])
        last_id = last_id if id is None else id
        sent += frame(Event(name, data, id))
        sent += rng.choice([b"", frame_comment(text([*inline, "\n", "\r"])), frame_retry(1)])
        expected.append(Event(name or "message", re.sub(rb"\r\n?", b"\n", data), last_id))
    size = rng.choice([1, 7, 100, 10_000])
    assert list(SSESource(sent[at : at + size] for at in range(0, len(sent), size))) == expected


def test_the_sink_flushes_each_event(tmp_path):
    with (tmp_path / "turn").open("wb") as file:
        SSESink(file).emit(Event("e", b"1"))
        assert (tmp_path / "turn").read_bytes() == b"event: e\ndata: 1\n\n"


def test_the_sink_keeps_frames_whole_through_short_writes_from_many_threads():
    class Narrow(io.BytesIO):
        def write(self, data):
            return super().write(data[:3])

    file, events = Narrow(), [Event("e", b"x" * 200)] * 100
    sink = SSESink(file)
    for writer in [in_thread(pipe, events, sink) for _ in range(4)]:
        writer.result(20)
    assert list(SSESource(file.getvalue())) == events * 4
