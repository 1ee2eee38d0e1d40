"""Turns and hubs for the tests of the Redis store."""

from contextlib import contextmanager
from types import SimpleNamespace

from essessey_sync import Event, Hub
from essessey_sync.stores import RedisEventStore
from essessey_sync.stores.packing import Chunk, pack_events
from essessey_sync.stores.turns import Seal
from tests.support import records
from tests.support.records import LONG
from tests.support.turns import Gated
from tests.support.waiting import wait_until


def key_of(prefix, name):
    return f"{prefix}:{{{prefix}:format}}:{name}"


def record(id, owner="ann"):
    """A turn on a stream of its own."""
    return records.record(id, owner=owner, stream=id)


def numbered(start, stop, size=0):
    return [Event("e", b"%d" % n + b"." * size) for n in range(start, stop)]


def batch(id, start, stop, size=0):
    events = pack_events(numbered(start, stop, size)) if stop > start else b""
    return records.batch(start, stop, id, renew=True)._replace(events=events)


def ending(id, stored, keep=LONG, **debts):
    """A batch that adds a last event and ends the turn."""
    last = Chunk(stored + 1, pack_events(numbered(stored, stored + 1)), "completed")
    return batch(id, stored, stored)._replace(seal=Seal(last, 1.5, keep, debts), release=True)


def events_of(fetch, id, position=0):
    """Return an ended turn's events after `position`, as `read` or `follow` gives them."""
    events, has_ended = records.replay(SimpleNamespace(read=fetch), id, position)
    assert has_ended
    return events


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
