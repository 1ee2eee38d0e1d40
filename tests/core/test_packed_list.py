import random
import threading
import tracemalloc

import pytest

from essessey_sync import Event, Publisher
from essessey_sync.core import packed_list
from essessey_sync.core.packed_list import PAGE_ITEMS, PackedList
from essessey_sync.hub.outlet import Outlet
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.sse import frame
from tests.support.waiting import wait_until


def events(start, count):
    return [Event("e", b"%d" % n, str(n) if n % 3 else None) for n in range(start, start + count)]


@pytest.mark.parametrize("seed", range(10))
def test_it_reads_as_a_list_does_whichever_pages_are_packed(seed, monkeypatch):
    monkeypatch.setattr(PackedList, "_pack_later", lambda self: None)
    chance, packed, plain = random.Random(seed), PackedList(Event), []
    for _ in range(8):
        more = events(len(plain), chance.randrange(100))
        plain += more
        packed.extend(more)
    for page in range(0, len(plain) - PAGE_ITEMS + 1, PAGE_ITEMS):
        if chance.random() < 0.7:
            packed.pack(page, page + PAGE_ITEMS)
    assert packed.copy() == list(packed) == plain
    for _ in range(200):
        start, stop = (chance.randint(-len(plain) - 9, len(plain) + 9) for _ in range(2))
        at = slice(start, chance.choice([stop, None]), chance.choice([None, None, 2, -1]))
        assert packed[at] == plain[at]
        assert packed[start % len(plain)] == plain[start % len(plain)]
        first, last = sorted((start % len(plain), stop % len(plain)))
        assert list(packed.walk(first, last)) == plain[first:last]
    with pytest.raises(IndexError):
        packed[len(plain)]


def test_a_page_that_cannot_be_packed_stays_as_it_is():
    packed, items = PackedList(Event), [Event("\ud800", b"")] * PAGE_ITEMS
    packed.extend(items)
    packed.pack(0, PAGE_ITEMS)
    assert packed.copy() == items


def test_a_live_token_that_is_read_takes_under_120_bytes_and_replays_the_same(monkeypatch):
    monkeypatch.setattr(packed_list, "_FRESH_SECONDS", 0)
    count, log, digest = 5000, TurnLog("turn"), []
    pub = Publisher(Outlet(log, 10**9))
    tracemalloc.start()
    try:
        for number in range(count):
            pub.text(f" word{number % 97}")
        digest.append(hash(log.frames(frame, 0, len(log.events), 10**9)[0]))
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 120 * count)
    finally:
        tracemalloc.stop()
    wait_until(lambda: "essessey-packer" not in [each.name for each in threading.enumerate()])
    assert [hash(log.frames(frame, 0, len(log.events), 10**9)[0])] == digest
    assert log.snapshot().text == pub.snapshot().text
