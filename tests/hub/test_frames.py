"""What readers of one log are sent, whether it is made for them or shared."""

import random

import pytest

from essessey_sync import CannotResume, Event
from essessey_sync.core.packed_list import PAGE_ITEMS
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.sse import frame
from essessey_sync.ws.frames import text_frame


def log_of(events):
    log = TurnLog("turn")
    log.extend(events, final=False)
    return log


@pytest.mark.parametrize("seed", range(8))
def test_any_read_in_any_order_gives_those_events_frames_within_the_limit(seed):
    chance = random.Random(seed)
    sizes = chance.choices([5, 80, 20_000], [200, 200, 1], k=PAGE_ITEMS * 8 + 9)
    events = [Event("e", b'"%b"' % (b"x" * size), str(n)) for n, size in enumerate(sizes)]
    log = log_of(events)
    for _ in range(300):
        encode, limit = chance.choice([frame, text_frame]), chance.choice([1, 5000, 10**6])
        start = chance.choice([0, PAGE_ITEMS, chance.randrange(len(events))])
        stop = chance.choice([start + 1, len(events), chance.randint(start + 1, len(events))])
        data, reached = log.frames(encode, start, stop, limit)
        assert data == b"".join(map(encode, events[start:reached]))
        assert start < reached <= stop
        assert reached == stop or len(data) >= limit
        assert len(data) < limit + 20_100


def test_late_readers_after_the_second_encode_no_whole_page_again():
    log, seen = log_of([Event("e", b"1")] * (PAGE_ITEMS * 40 + 3)), []

    def encode(event):
        seen.append(event)
        return frame(event)

    replays = {log.frames(encode, 0, len(log.events), 10**6) for _ in range(2)}
    seen.clear()
    assert {log.frames(encode, 0, len(log.events), 10**6)} == replays
    assert len(seen) == 3


@pytest.mark.parametrize("good", [PAGE_ITEMS, PAGE_ITEMS + 5])
def test_every_reader_gets_all_that_comes_before_an_event_with_no_frame(good):
    log = log_of([Event("e", b"1")] * good + [Event("line\nbreak", b"1"), Event("e", b"1")])
    for _ in range(3):
        assert log.frames(frame, 0, good + 2, 10**6) == (frame(Event("e", b"1")) * good, good)
        with pytest.raises(CannotResume):
            log.frames(frame, good, good + 2, 10**6)
