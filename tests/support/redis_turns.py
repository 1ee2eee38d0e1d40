"""Turns and hubs for the tests of the Redis store."""

from contextlib import contextmanager

from essessey_sync import Event, Hub
from essessey_sync.stores import RedisEventStore
from essessey_sync.stores.turns import (
    Batch,
    Chunk,
    Seal,
    TurnRecord,
    key_for,
    pack_events,
    unpack_events,
)
from tests.support.turns import Gated
from tests.support.waiting import wait_until

LONG = 600


def key_of(prefix, name):
    return f"{prefix}:{{{prefix}:format}}:{name}"


def record(id, owner="ann", stream=None):
    return TurnRecord(id, key_for(owner, stream or id), owner, stream or id, "message", "model")


def numbered(start, stop, size=0):
    return [Event("e", b"%d" % n + b"." * size) for n in range(start, stop)]


def batch(id, start, stop, size=0):
    events = pack_events(numbered(start, stop, size)) if stop > start else b""
    return Batch(id, "me", True, start, stop, events)


def ending(id, stored, keep=LONG, **debts):
    """A batch that adds a last event and ends the turn."""
    last = Chunk(stored + 1, pack_events(numbered(stored, stored + 1)), "completed")
    return batch(id, stored, stored)._replace(seal=Seal(last, 1.5, keep, debts), release=True)


def events_of(fetch, id, position=0):
    """Return an ended turn's events after `position`, as `read` or `follow` gives them."""
    events, has_ended = [], False
    while not has_ended:
        for chunk in fetch({id: position})[id]:
            unpacked = unpack_events(chunk.events)
            assert not unpacked or len(unpacked) >= chunk.stop - position, "a hole"
            events += unpacked[position - chunk.stop :]
            position, has_ended = chunk.stop, bool(chunk.ending)
    return events


def compact(store):
    while store.compact():
        pass


@contextmanager
def hubs(prefix):
    """Gives a function that makes hubs, and closes them afterwards."""
    made = []

    def make(client, prefix=prefix, **options):
        made.append(Hub(RedisEventStore(client, prefix=prefix), **options))
        return made[-1]

    try:
        yield make
    finally:
        for hub in made:
            hub.close(0)


def gated(hub):
    producer = Gated()
    turn = hub.start(producer, owner=1, stream_id="s")
    assert producer.waiting.wait(30)
    wait_until(lambda: not hub.stats()["store_backlog"])
    return turn, producer


def follow_and_stop(producing, following):
    turn, _ = gated(producing)
    remote = following.get("s", owner=1)
    source = remote.events()
    remote.cancel()
    assert list(source) == list(turn.events())
    assert (remote.result(30).status, remote.result(30).text) == ("cancelled", "one")
