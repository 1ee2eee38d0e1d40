"""The fake model and the hand-made payload, the same for every contender."""

import json
import time
from itertools import cycle, islice

from benchmarks.measure import tokens

INTERVAL = 1 / 25
_TOKENS = tokens(1000)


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
    return json.dumps({"type": "content_block_delta", "index": 0, "delta": delta})
