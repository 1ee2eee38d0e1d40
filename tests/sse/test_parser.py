import base64
import io
import itertools
import random
import socket

import pytest

from essessey_sync import Event, EventTooLarge
from essessey_sync.sse import SSESource
from essessey_sync.sse.parser import SSEParser
from tests.support.corpus import sse_vectors


def single_bytes(data):
    return (data[at : at + 1] for at in range(len(data)))


def observed(chunks, **options):
    """Everything that a caller can see."""
    source = SSESource(chunks, **options)
    events = [(event, source.last_event_id) for event in source]
    return events, source.last_event_id, source.retry


def pushed(chunks, **options):
    parser = SSEParser(**options)
    return [event for chunk in chunks for event in parser.parse([chunk])]


@pytest.mark.parametrize("cut", [bytes, single_bytes, io.BytesIO])
@pytest.mark.parametrize("vector", sse_vectors())
def test_every_vector_of_the_corpus_gives_its_events(vector, cut):
    events, _, retry = observed(cut(base64.b64decode(vector["input_b64"])))
    assert [
        {"event": event.event, "data": event.data.decode(), "last_event_id": last_id}
        for event, last_id in events
    ] == vector["events"]
    assert retry == (None if vector["retry"] is None else vector["retry"] / 1000)


@pytest.mark.parametrize("seed", range(20))
def test_the_fast_paths_agree_with_the_general_one_wherever_the_chunks_are_cut(seed):
    rng = random.Random(seed)
    whole = [b"id: 1\nevent: e\ndata: x\n\n", b"data: \xc3\xa9\n\n", b"event: f\ndata: y\n\n"]
    parts = [b"id: ", b"event: ", b"data: ", b"data", b"id:", b"retry: ", b": ", b" ", b"7", b"x"]
    odd = [b"\r", b"\r\n", b"\0", b"\xff", b"\xe2\x82", b"\xef\xbb\xbf"]
    for _ in range(100):
        alphabet = whole + parts + [b"\n"] * 4 + [b"\n\n"] * 2 + rng.sample(odd, 2)
        pieces = rng.choices(alphabet, k=30)
        data = b"".join(pieces)
        cuts = [0, *sorted(rng.choices(range(len(data)), k=4)), len(data)]
        at_random = [data[start:stop] for start, stop in itertools.pairwise(cuts)]
        by_event = [block + b"\n\n" for block in data.split(b"\n\n")]
        by_event[-1] = by_event[-1][:-2]
        general = observed(single_bytes(data))  # No fast path takes a single byte.
        lenient = pushed(single_bytes(data), is_whole=bytes.isdigit)
        for chunks in [data], pieces, at_random, by_event:
            assert observed(chunks) == general, data
            assert pushed(chunks) == [event for event, _ in general[0]], data
            assert pushed(chunks, is_whole=bytes.isdigit) == lenient, data


@pytest.mark.parametrize("line", [b"id: data: x", b"event: data: x", b"id: event: e"])
def test_a_field_whose_value_looks_like_a_field_is_not_an_event(line):
    assert len(list(SSESource([b"data: 1\n\n", line + b"\n\n"]))) == 1


def test_an_id_persists_until_it_is_reset_and_an_unfinished_event_sets_none():
    source = SSESource(b"data: 0\n\nid: a\ndata: 1\n\ndata: 2\n\nid\ndata: 3\n\nid: b\ndata: 4\n")
    assert [event.id for event in source] == [None, "a", "a", ""]
    assert source.last_event_id == ""


@pytest.mark.parametrize("buffering", [0, -1])
@pytest.mark.parametrize("ending", [b"\n\n", b"\r\r", b"\r\n\r\n"])
def test_an_event_from_a_socket_comes_as_soon_as_it_is_whole(buffering, ending):
    writer, reader = socket.socketpair()
    reader.settimeout(20)
    with writer, reader, SSESource(reader.makefile("rb", buffering)) as source:
        for data in b"1", b"2":
            writer.sendall(b"data: " + data + ending)
            assert next(source) == Event("message", data)


@pytest.mark.parametrize("endless", [b"x" * 4096, b"data: " + b"x" * 4096 + b"\n"])
def test_an_endless_event_is_refused_at_the_default_limit(endless):
    chunks = itertools.chain([b"data: "], itertools.repeat(endless, 4200))
    with pytest.raises(EventTooLarge, match="max_event_bytes"):
        list(SSESource(chunks))


@pytest.mark.parametrize("cut", [bytes, single_bytes])
def test_the_limit_is_for_one_event_however_it_arrives(cut):
    assert len(list(SSESource(cut(b"data: small\n\n" * 50), max_event_bytes=30))) == 50
    with pytest.raises(EventTooLarge):
        list(SSESource(cut(b"data: " + b"x" * 31 + b"\n\n"), max_event_bytes=30))


def test_a_large_event_in_small_chunks_is_read_whole():
    chunks = [b"data: ", *[b"x" * 100] * 150_000, b"\n\n"]  # Quadratic time would take minutes.
    assert [len(event.data) for event in SSESource(chunks)] == [15_000_000]


@pytest.mark.parametrize("stream", [io.StringIO("data: 1\n\n"), ["data: 1\n\n"], "data: 1\n\n"])
def test_text_is_refused_with_advice(stream):
    with pytest.raises(TypeError, match="'rb'"):
        list(SSESource(stream))


def test_closing_closes_the_stream_and_ends_the_events():
    file = io.BytesIO(b"data: 1\n\ndata: 2\n\n")
    with SSESource(file) as source:
        next(source)
    assert file.closed and list(source) == []
