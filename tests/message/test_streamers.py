import pytest

from essessey_sync import (
    LineStreamer,
    ProtocolError,
    TextStreamer,
    ThinkingStreamer,
    TurnCancelled,
)

KINDS = [TextStreamer, ThinkingStreamer, LineStreamer]


def contents(pub):
    return [(block["type"], block[block["type"]]) for block in pub.snapshot().blocks]


@pytest.mark.parametrize("kind", KINDS)
def test_a_streamer_without_a_publisher_is_a_file_that_accumulates(kind):
    with kind(None) as streamer:
        print("a", 1, file=streamer, flush=True)
        assert (streamer.write("b\ud83d"), streamer.write("\ude42")) == (2, 1)
    assert streamer.text == "a 1\nb🙂"
    with pytest.raises(ProtocolError, match="closed"):
        streamer.write("c")


@pytest.mark.parametrize("kind", KINDS)
def test_a_streamer_with_no_content_opens_no_block(pub, kind):
    with kind(pub) as streamer:
        streamer.write("")
    assert contents(pub) == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_cancel_stops_writes_and_closing_is_still_safe(pub, kind):
    with kind(pub) as streamer:
        streamer.write("a")
        pub.cancel()
        with pytest.raises(TurnCancelled):
            streamer.write("b")


def test_each_streamer_owns_one_block(pub):
    with TextStreamer(pub) as first, TextStreamer(pub) as second:
        for streamer, chunk in (first, "a"), (second, "b"), (first, "c"):
            streamer.write(chunk)
    assert contents(pub) == [("text", "ac"), ("text", "b")]
    assert pub.snapshot().unfinished_blocks == []


def test_text_closes_a_streamers_thinking_and_more_thinking_opens_another_block(pub):
    with ThinkingStreamer(pub) as thinking:
        thinking.write("a")
        pub.text("b")
        assert pub.snapshot().unfinished_blocks == [1]
        thinking.write("c")
    assert contents(pub) == [("thinking", "a"), ("text", "b"), ("thinking", "c")]
    assert thinking.text == "ac"


def test_lines_are_held_until_whole_then_transformed_or_dropped(pub):
    with LineStreamer(pub, lambda line: None if line == "drop" else f"<{line}>") as lines:
        lines.write("se")
        assert contents(pub) == []
        lines.write("cret\r")
        lines.write("\ndrop\n\nlast")
        assert pub.snapshot().text == "<secret>\r\n<>\n"
    assert pub.snapshot().text == lines.text == "<secret>\r\n<>\n<last>"


def test_finishing_the_turn_flushes_a_line_streamer_that_was_left_open(pub):
    LineStreamer(pub, str.upper).write("last")
    pub.finish()
    assert pub.snapshot().text == "LAST"
