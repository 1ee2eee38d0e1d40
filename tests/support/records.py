"""What a hub would hand to its store."""

from essessey_sync import Event
from essessey_sync.stores.packing import Chunk, pack_events, unpack_events
from essessey_sync.stores.turns import Batch, Seal, TurnRecord, key_for
from tests.support.waiting import wait_until

LONG = 600
INSTANT = 0.001
ENDED_AT = 1_700_000_000.1234567


def record(id="t1", *, owner="ann", stream="s", **fields):
    return TurnRecord(id, key_for(owner, stream), owner, stream, "message", "model", **fields)


def events(start, stop):
    return [Event("e", b"%d" % n, str(n)) for n in range(start, stop)]


def batch(start, stop, id="t1", *, holder="me", renew=False, **fields):
    packed = pack_events(events(start, stop)) if stop > start else b""
    return Batch(id, holder, renew, start, stop, packed, **fields)


def seal(at, ending="completed", *, keep=LONG, **debts):
    """An ending whose one event is at position `at`."""
    return Seal(Chunk(at + 1, pack_events(events(at, at + 1)), ending), ENDED_AT, keep, debts)


def start(store, id="t1", *, holder="me", term=LONG, ttl=LONG, **fields):
    assert store.create(record(id, **fields), holder, term, ttl) is None


def end(store, id="t1", at=0, **options):
    assert store.write([batch(at, at, id, seal=seal(at, **options), release=True)], LONG) == {}


def reap(store):
    return wait_until(lambda: store.sweep(INSTANT, reap=True))


def write_log(store, pieces, id="t1"):
    """Append each list of events as one chunk, and return the position after them."""
    at = 0
    for piece in pieces:
        written = Batch(id, "me", False, at, at + len(piece), pack_events(piece))
        assert store.write([written], LONG) == {}
        at = written.stop
    return at


def replay(store, id="t1", position=0):
    """Return the events after a position, and the ending if they reach it."""
    found, ending = [], ""
    while not ending and (chunks := store.read({id: position}).get(id)):
        for chunk in chunks:
            unpacked = unpack_events(chunk.events)
            if unpacked:
                assert chunk.stop - len(unpacked) <= position < chunk.stop
            found += unpacked[position - chunk.stop :]
            position, ending = chunk.stop, chunk.ending
    return found, ending


def finish(chore):
    """Repeat `purge` or `compact` while it has more to do, and return how many steps it took."""
    steps = 1
    while chore():
        steps += 1
        assert steps < 10_000
    return steps
