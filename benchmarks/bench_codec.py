"""CPU per event to write, parse and reassemble token-sized deltas.

Every contender starts from the same input, does no I/O, and is checked to give the same answer.
The peers' parsers are driven directly, without their HTTP clients, which is in their favour.
"""

import codecs
from collections import deque
from functools import partial
from types import SimpleNamespace

import anthropic
import httpx2
import msgspec
from fastapi.sse import format_sse_event
from httpx_sse._decoders import SSEDecoder, SSELineDecoder
from ld_eventsource.reader import _BufferedLineReader, _SSEReader
from sse_starlette import ServerSentEvent

from benchmarks.measure import cpu_costs, report, tokens
from benchmarks.server.model import payload
from essessey_sync import Publisher, reassemble
from essessey_sync.sse import SSESource, frame

DELTAS = 20_000
NAME = "content_block_delta"
EPOCH = "vJ1mX0cT8kq3RzYh5nWb2A"


def write_ours(words):
    frames = []
    sink = SimpleNamespace(emit=lambda event: frames.append(frame(event)))
    with Publisher(sink, epoch=EPOCH) as pub:
        for word in words:
            pub.text(word)
    return frames


def write_fastapi(words):
    return [
        format_sse_event(data_str=payload(word).decode(), event=NAME, id=f"{EPOCH}.{number}")
        for number, word in enumerate(words)
    ]


def write_starlette(words):
    return [
        ServerSentEvent(payload(word).decode(), event=NAME, id=f"{EPOCH}.{number}").encode()
        for number, word in enumerate(words)
    ]


def parse_launchdarkly(chunks):
    return _SSEReader(_BufferedLineReader.lines_from(chunks)).events_and_comments()


def parse_httpx_sse(chunks):
    lines, events = SSELineDecoder(), SSEDecoder()
    for text in codecs.iterdecode(chunks, "utf-8"):
        for line in lines.decode(text):
            if (event := events.decode(line)) is not None:
                yield event


def text_ours(chunks):
    return reassemble(SSESource(chunks)).text


def text_launchdarkly(chunks):
    parts = []
    for event in parse_launchdarkly(chunks):
        fields = msgspec.json.decode(event.data)
        if fields["type"] == NAME:
            parts.append(fields["delta"]["text"])
    return "".join(parts)


def text_anthropic(client, chunks):
    client.body = chunks
    with client.messages.stream(model="m", max_tokens=1, messages=[]) as stream:
        return stream.get_final_text()


def anthropic_client():
    def answer(request):
        return httpx2.Response(200, content=iter(client.body))

    http = httpx2.Client(transport=httpx2.MockTransport(answer))
    client = anthropic.Anthropic(api_key="unused", http_client=http)
    return client


def drain(parse, chunks):
    deque(parse(chunks), 0)


def in_chunks(frames, size=16 * 1024):
    whole = b"".join(frames)
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def main():
    words = tokens(DELTAS)
    frames = write_ours(words)
    chunkings = {"one event a chunk": frames, "16 KiB chunks": in_chunks(frames)}

    writers = {
        "essessey_sync": write_ours,
        "fastapi.sse with msgspec": write_fastapi,
        "sse-starlette with msgspec": write_starlette,
    }
    assert all(text_launchdarkly(write(words)) == "".join(words) for write in writers.values())
    work = {name: partial(write, words) for name, write in writers.items()}
    report("pub.text() to SSE bytes, per event", cpu_costs(work, DELTAS))

    parsers = {
        "essessey_sync": SSESource,
        "launchdarkly-eventsource": parse_launchdarkly,
        "httpx-sse": parse_httpx_sse,
    }
    for chunking, chunks in chunkings.items():
        assert all(len(list(parse(chunks))) == len(frames) for parse in parsers.values())
        work = {name: partial(drain, parse, chunks) for name, parse in parsers.items()}
        report(f"Parse, {chunking}, per event", cpu_costs(work, len(frames)))

    # The SDK copies its text on every delta, so it gets a turn of ordinary length.
    short_words = words[:2000]
    short_frames = write_ours(short_words)
    readers = {
        "essessey_sync": text_ours,
        "launchdarkly-eventsource with msgspec": text_launchdarkly,
        "anthropic SDK": partial(text_anthropic, anthropic_client()),
    }
    for chunking, chunks in zip(chunkings, (short_frames, in_chunks(short_frames)), strict=True):
        assert all(read(chunks) == "".join(short_words) for read in readers.values())
        work = {name: partial(read, chunks) for name, read in readers.items()}
        report(f"Bytes to message, {chunking}, per event", cpu_costs(work, len(short_frames)))
