"""The fake model and the hand-made payload, the same for every contender."""

import time
from itertools import cycle, islice

import msgspec

from benchmarks.measure import tokens

INTERVAL = 1 / 25
_TOKENS = tokens(1000)
_encode = msgspec.json.Encoder().encode


def fast(count):
    return islice(cycle(_TOKENS), count)


def stamp():
    return f"{time.monotonic_ns()} "


def paced(count):
    for _ in range(count):
        time.sleep(INTERVAL)
        yield stamp()


def payload(token):
    delta = {"type": "text_delta", "text": token}
    return _encode({"type": "content_block_delta", "index": 0, "delta": delta})


def event(token, number=0):
    """As sse-starlette takes it."""
    return {"id": str(number), "event": "content_block_delta", "data": payload(token).decode()}


def frame(token, number=0):
    return b"id: %d\nevent: content_block_delta\ndata: %b\n\n" % (number, payload(token))
