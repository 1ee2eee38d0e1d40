"""The contract of the hub's private interface, on every store."""

import pytest

from essessey_sync import Event, stores
from essessey_sync.stores.turns import VERDICT_POSITION, Batch, TurnRecord, pack_events
from tests.support.waiting import in_thread, wait_until

LONG = 600
INSTANT = 0.001


@pytest.fixture
def store(store_url):
    with stores.from_url(store_url) as store:
        yield store._turns


def record(id="t1"):
    return TurnRecord(id, "key", "owner", "stream", "message", "model")


def batch(start, stop, *, holder="me", final=False, renew=False):
    events = [Event("e", b"%d" % n) for n in range(start, stop)]
    return Batch("t1", holder, start, stop, pack_events(events) if events else b"", final, renew)


def stops(store, position=0):
    return [chunk.stop for chunk in store.read({"t1": position}).get("t1", [])]


def lapse(store, holder="me"):
    store.create(record(), holder, INSTANT, LONG)
    wait_until(lambda: store.lookup("t1").overdue)


def test_a_stream_has_one_live_turn(store):
    assert store.create(record(), "me", LONG, LONG) is None
    assert store.create(record(), "me", LONG, LONG) is None  # As after a lost reply.
    assert store.create(record("t2"), "me", LONG, LONG) == record()
    store.write([batch(0, 1, final=True)], LONG)
    assert store.create(record("t2"), "me", LONG, LONG) is None
    assert store.newest("key") == record("t2")
    assert store.states(["t1", "t2", "t3"]) == {"t1": "ended", "t2": "live"}


def test_of_racing_claims_one_wins(store):
    store.create(record(), "", LONG, LONG)
    claims = [in_thread(store.claim, "t1", f"h{n}", LONG) for n in range(8)]
    assert [claim.result(30) for claim in claims].count(record()) == 1


def test_a_batch_is_taken_only_at_the_end_and_from_the_holder(store):
    assert store.write([batch(0, 2)], LONG) == {"t1": "missing"}
    store.create(record(), "me", LONG, LONG)
    assert store.write([batch(0, 2)], LONG) == {}
    assert store.write([batch(0, 3)], LONG) == {"t1": 2}
    assert store.write([batch(3, 4)], LONG) == {"t1": 2}
    assert store.write([batch(2, 4, holder="other")], LONG) == {"t1": "reaped"}
    assert store.write([batch(2, 4, final=True)], LONG) == {}
    assert store.write([batch(4, 5)], LONG) == {"t1": 4}
    assert (stops(store), stops(store, 3), stops(store, 4)) == ([2, 4], [4], [])


@pytest.mark.parametrize(("holder", "verdict"), [("me", "producer_lost"), ("", "never_claimed")])
def test_a_lapsed_lease_gets_a_grace_and_then_one_verdict_after_every_cursor(
    store, holder, verdict
):
    lapse(store, holder)
    assert store.sweep(INSTANT, reap=True) == []
    assert wait_until(lambda: store.sweep(INSTANT, reap=True)) == [record()._replace(ended=True)]
    assert store.sweep(INSTANT, reap=True) == []
    assert store.read({"t1": 10**9}) == {"t1": [(VERDICT_POSITION, b"", verdict)]}
    assert store.write([batch(0, 1, renew=True)], LONG) == {"t1": "reaped"}
    assert store.claim("t1", "late", LONG) is None


def test_a_lapsed_lease_can_be_renewed_until_it_is_reaped(store):
    lapse(store)
    for _ in range(20):
        assert store.sweep(INSTANT, reap=False) == []
    assert store.write([batch(0, 0, renew=True)], LONG) == {}
    assert store.sweep(INSTANT, reap=True) == []
    assert store.lookup("t1") == record()


def test_a_cancel_is_a_flag_until_the_turn_ends(store):
    store.create(record(), "me", LONG, LONG)
    store.request_cancel("t1")
    assert store.notices().cancelled == ["t1"]
    store.write([batch(0, 1, final=True)], LONG)
    store.request_cancel("t1")
    assert store.notices().cancelled == []


def test_an_ended_turn_expires(store):
    store.create(record(), "me", LONG, INSTANT)
    store.write([batch(0, 1, final=True)], LONG)
    wait_until(lambda: store.lookup("t1") is None)
    assert store.newest("key") is None
    assert stops(store) == []
