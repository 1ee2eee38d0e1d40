"""Async upstreams: where they are published, and how they are closed."""

import asyncio
import subprocess
import sys
import threading

import httpx
import pytest

from essessey_sync import InMemorySink, Publisher, TurnCancelled, UpstreamError
from essessey_sync.providers import NotAStream, relay
from tests.providers.hosts import DONE, Trip, chunk, sse
from tests.providers.loopback import Refusal
from tests.support.waiting import in_thread, wait_until

CHAT = [chunk(content="Hel"), chunk(content="lo"), chunk("stop")]


class Stream:
    def __init__(self, items):
        self.items, self.closed = list(items), False

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self.items:
            raise StopAsyncIteration
        if isinstance(self.items[0], BaseException):
            raise self.items[0]
        return self.items.pop(0)

    async def aclose(self):
        self.closed = True


async def generated(items):
    for item in items:
        yield item


async def opened(stream):
    return stream


@pytest.mark.parametrize(
    "shape",
    [
        generated,
        lambda frames: generated([sse(*frames)]),
        lambda frames: opened(Stream(frames)),
        lambda frames: lambda: opened(generated(frames)),
        lambda frames: httpx.Response(200, content=generated([sse(*frames)])),
    ],
    ids=["dicts", "bytes", "awaitable", "function", "response"],
)
def test_every_shape_of_async_upstream_is_read(shape):
    turn = Trip(shape(CHAT)).turn
    assert (turn.text, turn.stop_reason) == ("Hello", "end_turn")


def test_a_plain_async_clients_refusal_leads_to_the_fallback(host, pub, caplog):
    host.play(Refusal(503, {"detail": "Busy."}), sse(*CHAT, DONE))

    def ask():
        return httpx.AsyncClient().stream("POST", host.url, json={})

    assert relay(pub, ask, fallbacks=[ask]).text == "Hello"
    assert "(503)" in caplog.text


@pytest.mark.parametrize("may_block", [False, True])
def test_only_a_sink_that_may_block_is_called_on_the_producers_thread(may_block):
    threads = set()

    class Sink:
        def emit(self, event):
            if event.event == "content_block_delta":
                threads.add(threading.current_thread())

    pub = Publisher(Sink())
    pub.may_block = may_block
    relay(pub, generated(CHAT))
    assert [thread is threading.current_thread() for thread in threads] == [may_block]


def test_a_blocked_sink_holds_back_its_own_upstream_and_no_other_turn(pub):
    blocked, release = threading.Event(), threading.Event()

    class Slow(InMemorySink):
        def emit(self, event):
            if event.event == "content_block_delta":
                blocked.set()
                release.wait(60)

    upstream = Stream(CHAT)
    slow = in_thread(relay, Publisher(Slow()), upstream)
    assert blocked.wait(20)
    assert in_thread(relay, pub, generated(CHAT)).result(20).text == "Hello"
    assert upstream.items == CHAT[1:]
    release.set()
    assert slow.result(20).text == "Hello"


@pytest.mark.parametrize("may_block", [False, True])
@pytest.mark.parametrize(
    ("items", "error"),
    [
        (CHAT[:1], UpstreamError),
        ([CHAT[0], ConnectionResetError()], UpstreamError),
        ([CHAT[0], asyncio.CancelledError()], UpstreamError),
        ([{"error": {"code": "quota"}}, *CHAT], UpstreamError),
        (["text"], NotAStream),
    ],
)
def test_a_stream_that_fails_is_closed(pub, may_block, items, error):
    pub.may_block, upstream = may_block, Stream(items)
    with pytest.raises(error):
        relay(pub, upstream)
    assert upstream.closed


def test_nothing_is_read_or_left_open_for_a_turn_that_was_stopped(pub):
    pub.cancel()
    stream, awaitable = Stream(CHAT), opened(None)
    for upstream in stream, awaitable:
        with pytest.raises(TurnCancelled):
            relay(pub, upstream)
    wait_until(lambda: stream.closed and awaitable.cr_frame is None)
    assert stream.items == CHAT


def test_misuse_is_named(pub):
    async def from_the_loop():
        relay(pub, generated(CHAT))

    with pytest.raises(NotAStream, match="stream=True"):
        relay(pub, opened({"choices": []}))
    with pytest.raises(NotAStream, match="awaitable that gives a list"):
        relay(pub, opened(CHAT))
    with pytest.raises(NotAStream, match="async def"):
        relay(pub, asyncio.get_running_loop)
    with pytest.raises(RuntimeError, match="waits for the event loop"):
        pub.run_async(from_the_loop())


def test_under_gevent_a_later_call_is_not_taken_for_one_from_the_loop():
    program = """
from gevent import monkey; monkey.patch_all()
import asyncio
from essessey_sync import InMemorySink, Publisher
for number in range(2):
    print(Publisher(InMemorySink()).run_async(asyncio.sleep(0, number)))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert printed.split() == ["0", "1"]
