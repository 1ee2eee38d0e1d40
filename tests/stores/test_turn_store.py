"""The contract of `TurnStore`, on every store."""

import os
import random
import threading
import time

import pytest

from essessey_sync import Event, stores
from essessey_sync.stores.packing import Chunk, pack_events, plain_size
from essessey_sync.stores.turns import LOST_POSITION, Batch, TurnStore, key_for
from tests.support.records import (
    ENDED_AT,
    INSTANT,
    LONG,
    batch,
    end,
    events,
    finish,
    reap,
    record,
    replay,
    seal,
    start,
    write_log,
)
from tests.support.turns import published
from tests.support.waiting import in_thread, wait_until

ANN = key_for("ann")
STREAM = record().stream_key
EVERY_DUTY = {"on_end": 10, "on_lost": 10, "recover": 10}
MEGABYTE = 1024 * 1024


@pytest.fixture
def store(store_url):
    with stores.from_url(store_url) as store:
        assert isinstance(store, TurnStore)
        yield store


def ended(id="t1", **fields):
    return record(id, **fields)._replace(ending="completed", ended_at=ENDED_AT)


def stops(store, position=0):
    return [chunk.stop for chunk in store.read({"t1": position}).get("t1", [])]


def lapse(store, **options):
    start(store, term=INSTANT, **options)
    wait_until(lambda: store.lookup("t1").overdue)


def take(store, limits=EVERY_DUTY, term=LONG):
    return sorted((d.turn.id, d.duty, d.attempt) for d in store.take_debts(limits, term))


def ids(turns):
    return [turn.id for turn in turns]


def race(count, function):
    barrier = threading.Barrier(count)

    def run(n):
        barrier.wait(30)
        return function(n)

    return [future.result(60) for future in [in_thread(run, n) for n in range(count)]]


# Starting


def test_a_record_comes_back_whole_whatever_its_text(store):
    text = "\0 \ud800 é ' \" \\ %s {a} :now $1"
    turn = record(owner=text, stream=text, started_at=ENDED_AT, metadata=text * 500, part=2)
    turn = turn._replace(has_on_end=True, recoveries=1, recoverable=True)
    assert store.create(turn, "me", LONG, LONG) is None
    assert store.lookup("t1") == store.newest(turn.stream_key) == turn
    assert store.owned(turn.owner_key) == [turn]


@pytest.mark.parametrize("id", ["", "t", "t1\0", "é", "' OR 1=1 --", "x" * 10_000], ids=range(6))
def test_an_unknown_id_finds_nothing(store, id):
    start(store, holder="")
    store.request_cancel(id)
    assert store.lookup(id) is store.claim(id, "me", LONG) is None
    assert store.states([id]) == store.read({id: 0}) == {}
    assert store.notices() == ([], [], [])


def test_a_stream_has_one_turn_that_has_not_ended(store):
    start(store)
    start(store)  # As after a lost reply.
    assert store.create(record("t2"), "me", LONG, LONG) == record()
    store.write([batch(0, 0, seal=seal(0))], LONG)
    assert store.create(record("t2"), "me", LONG, LONG) == record()
    end(store)
    start(store, "t2")
    start(store)
    assert store.newest(STREAM) == record("t2")
    assert store.states(["t1", "t2", "t3"]) == {"t1": "ended", "t2": "live"}


def test_of_racing_starts_one_wins(store):
    outcomes = race(8, lambda n: store.create(record(f"t{n}"), "me", LONG, LONG))
    winner = record(f"t{outcomes.index(None)}")
    assert outcomes.count(winner) == 7


def test_a_log_may_start_with_an_opening(store):
    for _ in range(2):
        store.create(record(), "me", LONG, LONG, opening=Chunk(3, pack_events(events(0, 3))))
    assert store.write([batch(0, 1)], LONG) == {"t1": 3}
    assert store.write([batch(3, 4)], LONG) == {}
    assert replay(store) == (events(0, 4), "")


def test_only_the_newest_turn_can_be_continued_and_only_once(store):
    assert store.create(record("t2", previous="t1"), "me", LONG, LONG) == "superseded"
    start(store)
    assert store.create(record("t2", previous="t0"), "me", LONG, LONG) == "superseded"
    assert store.create(record("t2", previous="t1"), "me", LONG, LONG) == record()
    end(store)
    outcomes = race(8, lambda n: store.create(record(f"n{n}", previous="t1"), "me", LONG, LONG))
    assert outcomes.count("superseded") == 7
    start(store, f"n{outcomes.index(None)}", previous="t1")


def test_a_lost_turn_is_restored_without_its_previous_but_not_past_a_live_one(store):
    first, second = record("t2", previous="t1"), record("t3", previous="t1")
    assert store.create(first, "me", LONG, LONG, restoring=True) is None
    assert store.create(second, "me", LONG, LONG, restoring=True) == first


def test_an_owner_is_held_to_a_limit_of_turns_that_have_not_ended(store):
    def create(id, **fields):
        return store.create(record(id, **fields), "me", LONG, LONG, owner_limit=3)

    outcomes = race(8, lambda n: create(f"t{n}", stream=str(n)))
    assert (outcomes.count(None), outcomes.count("over_limit")) == (3, 5)
    n = outcomes.index(None)
    assert create(f"t{n}", stream=str(n)) is None
    assert create("busy", stream=str(n)).id == f"t{n}"
    assert create("other", owner="bob") is None
    end(store, f"t{n}")
    assert (create("room"), create("none", stream="x")) == (None, "over_limit")


def test_a_turn_that_is_no_longer_the_newest_is_kept_no_longer_than_its_successors_ttl(store):
    start(store)
    end(store)
    start(store, "t2", ttl=INSTANT)
    wait_until(lambda: store.lookup("t1") is None)
    end(store, "t2", keep=INSTANT)
    wait_until(lambda: store.newest(STREAM) is None)


def test_of_racing_claims_one_wins_and_may_repeat(store):
    start(store, holder="")
    claims = race(8, lambda n: store.claim("t1", f"h{n}", LONG))
    assert claims.count(None) == 7
    assert store.claim("t1", f"h{claims.index(record())}", LONG) == record()
    assert store.claim("t1", "", LONG) is None


def test_a_claim_with_no_holder_only_moves_the_deadline(store):
    lapse(store, holder="")
    store.sweep(LONG, reap=True)
    assert store.claim("t1", "", LONG) == store.lookup("t1") == record()
    claimed = store.claim("t1", "me", LONG, recoverable=True)
    assert claimed == store.lookup("t1") == record(recoverable=True)


# Finding


def test_an_owners_turns_come_with_the_last_created_first(store):
    start(store, "z")
    end(store, "z")
    start(store, "other", owner="bob")
    start(store, "anyones", owner=None)
    start(store, "a", stream="second")
    start(store, "m")
    assert store.owned(ANN) == [record("m"), record("a", stream="second"), ended("z")]
    assert ids(store.owned(key_for(None))) == ["anyones"]
    assert store.owned(key_for("nobody")) == []


def test_recent_turns_are_listed_with_their_owners(store):
    start(store)
    start(store, "t2", owner="bob")
    end(store)
    assert store.recent(60) == {"t1": ANN, "t2": key_for("bob")}
    wait_until(lambda: store.recent(INSTANT) == {})


def test_asking_about_nothing_gives_nothing(store):
    assert store.states([]) == store.read({}) == store.write([], LONG) == {}
    assert store.take_debts({}, LONG) == []
    store.settle_debts({})


# The log


def test_a_batch_is_taken_only_at_the_end_and_from_the_holder(store):
    assert store.write([batch(0, 2)], LONG) == {"t1": "missing"}
    start(store)
    assert store.write([batch(0, 2)], LONG) == {}
    assert store.write([batch(0, 3)], LONG) == {"t1": 2}
    assert store.write([batch(3, 4)], LONG) == {"t1": 2}
    assert store.write([batch(1, 1, seal=seal(1), release=True)], LONG) == {"t1": 2}
    assert store.write([batch(2, 4, holder="other")], LONG) == {"t1": "reaped"}
    assert store.write([batch(2, 4)], LONG) == {}
    assert (stops(store), stops(store, 3), stops(store, 4)) == ([2, 4], [4], [])
    assert store.lookup("t1") == record()


def test_of_racing_copies_of_a_batch_one_is_taken(store):
    start(store)
    outcomes = race(8, lambda _: store.write([batch(0, 2)], LONG))
    assert (outcomes.count({}), outcomes.count({"t1": 2})) == (1, 7)


def test_one_write_serves_many_turns_and_a_refusal_spoils_no_other(store):
    names = [f"t{n}" for n in range(30)]
    for name in names:
        start(store, name, stream=name)
    batches = [batch(0, 1, "gone"), *(batch(int(name == "t7"), 2, name) for name in names)]
    assert store.write(batches, LONG) == {"gone": "missing", "t7": 0}
    assert store.read(dict.fromkeys(names, 0)).keys() == set(names) - {"t7"}


def test_a_refused_batch_still_renews(store):
    lapse(store)
    assert store.write([batch(5, 6)], LONG) == {"t1": 0}
    assert store.lookup("t1").overdue
    assert store.write([batch(5, 6, renew=True)], LONG) == {"t1": 0}
    assert store.lookup("t1") == record()


def test_a_turn_that_nobody_holds_goes_to_the_writer(store):
    start(store, holder="")
    assert store.write([batch(0, 1)], LONG) == {}
    assert store.claim("t1", "other", LONG) is None


def test_a_sealed_turn_shows_no_ending_until_it_is_released(store):
    start(store)
    assert store.write([batch(0, 2, seal=seal(2, on_end=0))], LONG) == {}
    assert store.write([batch(0, 2, seal=seal(2, on_end=0))], LONG) == {"t1": 2}
    store.write([batch(2, 5)], LONG)
    assert store.write([batch(2, 2, seal=seal(2, "failed", on_lost=0))], LONG) == {}
    assert (store.lookup("t1"), store.states(["t1"])) == (record(), {"t1": "live"})
    assert (replay(store), take(store)) == ((events(0, 2), ""), [])
    end(store, at=2, ending="cancelled")
    assert (store.lookup("t1"), replay(store)) == (ended(), (events(0, 3), "completed"))
    assert take(store) == [("t1", "on_end", 1)]


def test_after_its_own_ending_the_holders_batches_are_taken_and_change_nothing(store):
    start(store)
    last = batch(0, 2, renew=True, seal=seal(2), release=True)
    for written in (last, last, batch(3, 4), batch(3, 3, seal=seal(3, "failed"), release=True)):
        assert store.write([written], INSTANT) == {}
    assert store.write([batch(3, 4, holder="other")], LONG) == {"t1": "reaped"}
    assert store.claim("t1", "me", INSTANT) is None
    assert (store.lookup("t1"), replay(store)) == (ended(), (events(0, 3), "completed"))


def test_a_long_log_comes_in_pages(store):
    start(store)
    pieces = [[Event("e", bytes([n]) * size)] for n, size in enumerate([MEGABYTE // 2] * 30)]
    pieces.insert(9, [Event("huge", b"x" * 9 * MEGABYTE)])
    count = write_log(store, pieces)
    end(store, at=count)
    for _ in range(2):
        for position in (0, 7, 9, 10):
            *others, _ = sorted(plain_size(c.events) for c in store.read({"t1": position})["t1"])
            assert sum(others) < 6 * MEGABYTE
        assert replay(store)[0][:-1] == [event for [event] in pieces]
        finish(store.compact)


def test_following_gives_what_is_there_or_comes(store):
    start(store)
    assert store.follow({"t1": 0}, 0.01) == {}
    following = in_thread(wait_until, lambda: store.follow({"t1": 0, "gone": 0}, 10))
    store.write([batch(0, 2)], LONG)
    assert following.result(30) == store.read({"t1": 0}) == store.follow({"t1": 1}, 10)


def test_following_can_be_interrupted(store):
    start(store)
    following = in_thread(store.follow, {"t1": 0}, 60)
    wait_until(lambda: store.interrupt() or following.done())
    assert following.result() == {}


# Leases


@pytest.mark.parametrize(
    ("options", "ending", "duties"),
    [
        ({}, "producer_lost", ["on_end", "on_lost"]),
        ({"holder": ""}, "never_claimed", ["on_end", "on_lost"]),
        ({"holder": "", "recoverable": True}, "never_claimed", ["on_end", "on_lost"]),
        ({"recoverable": True}, "recovering", ["on_end", "on_lost", "recover"]),
    ],
)
def test_a_lapsed_lease_gets_a_grace_and_then_one_ending_after_every_reader(
    store, options, ending, duties
):
    lapse(store, **options)
    assert store.states(["t1"]) == {"t1": "overdue"}
    assert store.sweep(INSTANT, reap=True) == 0
    assert store.notices().suspect == ["t1"]
    assert (reap(store), store.sweep(INSTANT, reap=True)) == (1, 0)
    turn = store.lookup("t1")
    assert (turn.ending, turn.overdue, store.notices().suspect) == (ending, False, [])
    assert turn.ended_at == pytest.approx(time.time(), abs=60)
    assert store.read({"t1": 10**9}) == {"t1": [(LOST_POSITION, b"", ending)]}
    assert store.write([batch(0, 1, renew=True)], LONG) == {"t1": "reaped"}
    assert store.claim("t1", "late", LONG) is None
    assert take(store) == [("t1", duty, 1) for duty in duties]
    start(store, "t2")


def test_a_suspect_is_not_reaped_within_its_grace(store):
    lapse(store)
    assert [store.sweep(LONG, reap=True) for _ in range(3)] == [0, 0, 0]
    assert store.lookup("t1").overdue


def test_a_lapsed_lease_can_be_renewed_until_it_is_reaped(store):
    lapse(store)
    for _ in range(20):
        assert store.sweep(INSTANT, reap=False) == 0
    assert store.write([batch(0, 0, renew=True)], LONG) == {}
    assert store.sweep(INSTANT, reap=True) == 0
    assert (store.lookup("t1"), store.notices().suspect) == (record(), [])


def test_reaping_a_sealed_turn_releases_the_ending_that_it_has(store):
    lapse(store, recoverable=True)
    store.write([batch(0, 2, seal=seal(2, on_end=0))], LONG)
    assert reap(store) == 1
    assert store.lookup("t1") == ended(recoverable=True)
    assert replay(store) == (events(0, 3), "completed")
    assert take(store) == [("t1", "on_end", 1)]
    end(store, at=2)


def test_of_a_release_and_a_reaping_that_race_one_gives_the_ending(store):
    for n in range(10):
        start(store, f"t{n}", term=INSTANT)
        wait_until(lambda: store.sweep(INSTANT, reap=False) or store.notices().suspect)
        last = batch(0, 0, f"t{n}", seal=seal(0), release=True)
        steps = (lambda last=last: store.write([last], LONG), lambda: store.sweep(1, reap=True))
        refusals, reaped = race(2, lambda side, steps=steps: steps[side]())
        assert (refusals, reaped) in (({}, 0), ({f"t{n}": "reaped"}, 1))
        [chunk] = store.read({f"t{n}": 0})[f"t{n}"]
        assert chunk.ending == ("producer_lost" if reaped else "completed")


# Stopping


def test_a_cancel_is_a_flag_until_the_turn_ends(store):
    start(store)
    store.request_cancel("t1")
    store.write([batch(0, 0, renew=True, seal=seal(0))], LONG)
    assert store.notices() == (["t1"], [], [])
    end(store)
    store.request_cancel("t1")
    assert store.notices() == ([], [], [])


def test_a_stop_is_remembered_whether_it_comes_before_the_end_or_after(store):
    start(store), start(store, "t2", stream="second")
    store.request_cancel("t1")
    end(store), end(store, "t2")
    assert [store.lookup(id).stopped for id in ("t1", "t2")] == [True, False]
    store.request_cancel("t2"), store.request_cancel("unknown")
    assert (store.lookup("t2").stopped, store.notices().cancelled) == (True, [])


def test_an_erased_turn_leaves_only_its_id(store):
    start(store, "old", stream="second")
    end(store, "old", on_end=0)
    lapse(store, ttl=INSTANT)
    store.write([batch(0, 2)], LONG)
    store.request_cancel("t1")
    start(store, "other", owner="bob")
    assert sorted(ids(store.erase(ANN))) == ["old", "t1"]
    store.erase(ANN)
    finish(store.purge)
    finish(store.compact)
    assert store.states(["old", "t1", "other"]) == {
        "old": "erased",
        "t1": "erased",
        "other": "live",
    }
    assert store.lookup("t1") is store.newest(STREAM) is store.claim("t1", "me", LONG) is None
    assert (store.owned(ANN), store.read({"old": 0, "t1": 0}), take(store)) == ([], {}, [])
    assert store.recent(60).keys() == {"other"}
    cancelled, suspect, erased = store.notices()
    assert (cancelled, suspect, sorted(erased)) == ([], [], ["old", "t1"])
    assert store.write([batch(2, 3, renew=True)], LONG) == {"t1": "erased"}
    assert store.create(record(), "me", LONG, LONG, restoring=True) == "superseded"
    assert store.create(record("t2", previous="t1"), "me", LONG, LONG) == "superseded"
    assert [store.sweep(INSTANT, reap=True) for _ in range(3)] == [0, 0, 0]
    assert store.create(record("t2"), "me", LONG, LONG, owner_limit=1) is None


def test_one_stream_can_be_erased(store):
    start(store)
    start(store, "t2", stream="second")
    assert store.erase(key_for("bob"), STREAM) == []
    assert store.erase(ANN, STREAM) == [record()]
    assert ids(store.owned(ANN)) == ["t2"]


def test_an_erasure_wins_over_a_turn_that_would_continue_it(store):
    for n in range(10):
        start(store, f"t{n}")
        end(store, f"t{n}")
        following = record(f"n{n}", previous=f"t{n}")
        steps = (lambda: store.erase(ANN), lambda t=following: store.create(t, "me", LONG, LONG))
        race(2, lambda side, steps=steps: steps[side]())
        assert store.owned(ANN) == []


# Debts


def test_a_debt_is_taken_by_one_until_its_hold_passes_and_lasts_until_it_is_paid(store):
    start(store)
    end(store, on_end=0)
    taken = [
        debt for debts in race(6, lambda _: store.take_debts(EVERY_DUTY, LONG)) for debt in debts
    ]
    assert taken == [(ended(), "on_end", 1)]
    store.settle_debts({("t1", "on_end"): 0})
    assert wait_until(lambda: take(store, term=INSTANT)) == [("t1", "on_end", 2)]
    assert wait_until(lambda: take(store, term=INSTANT)) == [("t1", "on_end", 3)]
    store.settle_debts({("t1", "on_end"): None})
    store.settle_debts({("t1", "on_end"): 0, ("t1", "recover"): 0, ("gone", "on_end"): 0})
    assert take(store) == []


def test_a_debt_waits_for_its_delay_and_can_be_settled_before_the_release(store):
    start(store)
    store.write([batch(0, 0, seal=seal(0, on_end=0, recover=LONG, on_lost=0))], LONG)
    store.settle_debts({("t1", "on_end"): LONG})
    end(store)
    assert take(store) == [("t1", "on_lost", 1)]


@pytest.mark.parametrize("sealed_before", [False, True])
def test_a_paid_release_drops_only_the_debt_of_on_end(store, sealed_before):
    start(store)
    ending = seal(0, on_end=0, recover=0)
    if sealed_before:
        store.write([batch(0, 0, seal=ending)], LONG)
    store.write([batch(0, 0, seal=ending, release=True, paid=True)], LONG)
    assert take(store) == [("t1", "recover", 1)]


def test_debts_are_taken_by_duty_up_to_a_limit_and_past_those_of_sealed_turns(store):
    for n in range(5):
        start(store, f"t{n}", stream=str(n))
        store.write([batch(0, 0, f"t{n}", seal=seal(0, on_end=0, recover=0), release=n > 1)], LONG)
    assert [duty for _, duty, _ in take(store, {"on_end": 2, "recover": 0})] == ["on_end"] * 2
    assert [duty for _, duty, _ in take(store)].count("on_end") == 1


# Upkeep


def test_an_ended_turn_expires_with_its_log_and_debts(store):
    start(store)
    end(store, keep=INSTANT, on_end=0)
    wait_until(lambda: store.lookup("t1") is None)
    for _ in range(2):
        assert (store.newest(STREAM), store.owned(ANN), take(store)) == (None, [], [])
        assert store.states(["t1"]) == store.read({"t1": 0}) == {}
        assert store.write([batch(1, 2)], LONG) == {"t1": "missing"}
        finish(store.purge)
    assert store.is_empty == (not store.shared)


def test_an_expired_turn_can_be_written_anew_before_it_is_purged(store):
    start(store)
    end(store, keep=INSTANT)
    wait_until(lambda: store.lookup("t1") is None)
    start(store)
    assert store.write([batch(0, 2)], LONG) == {}
    assert replay(store) == (events(0, 2), "")


def test_a_seal_says_how_long_a_turn_is_kept_and_a_reaped_one_has_its_ttl(store):
    start(store, "paused", stream="second", ttl=INSTANT)
    end(store, "paused", keep=LONG)
    lapse(store, ttl=INSTANT)
    reap(store)
    wait_until(lambda: store.lookup("t1") is None)
    finish(store.purge)
    assert replay(store, "paused") == (events(0, 1), "completed")
    assert not store.is_empty


def answer(count):
    """The events of so many tokens, each with an id as a hub gives it."""
    generator = random.Random(1)
    words = ["".join(generator.choices("etaoinshrdlucmfw", k=4)) for _ in range(2000)]
    told = published(lambda pub: [pub.text(f" {generator.choice(words)}") for _ in range(count)])
    return [Event(e.event, e.data, f"Zq3x8Lw0pRt5vYb2NcKd7A.{n}") for n, e in enumerate(told, 1)]


@pytest.mark.parametrize("ending", ["completed", "producer_lost"])
def test_a_finished_turn_is_repacked_to_under_30_bytes_a_token_and_reads_the_same(
    store, ending, monkeypatch
):
    # Or the memory store would compress a turn of this length while it is live.
    monkeypatch.setattr("essessey_sync.stores.memory.tables._MAX_PLAIN_EVENTS", 1024)
    told = answer(600)
    start(store, term=INSTANT)
    write_log(store, [told[n : n + 2] for n in range(0, len(told), 2)])
    finish(store.compact)
    assert len(stops(store)) > 300
    end(store, at=len(told)) if ending == "completed" else reap(store)
    before = replay(store)
    assert (before[0][: len(told)], before[1]) == (told, ending)
    finish(store.compact)
    chunks = store.read({"t1": 0})["t1"]
    assert len(chunks) <= 2
    assert sum(len(chunk.events) for chunk in chunks) < 30 * 600
    for position in (0, 1, 299, len(told)):
        assert replay(store, position=position) == (before[0][position:], ending)
    assert not store.compact()


def test_a_long_turn_is_repacked_in_steps_by_several_while_others_read(store):
    told = answer(30_000)
    start(store)
    end(store, at=write_log(store, [told[n : n + 200] for n in range(0, len(told), 200)]))
    assert store.compact()
    packers = [in_thread(finish, store.compact) for _ in range(2)]
    while True:
        done = all(packer.done() for packer in packers)
        assert replay(store)[0][:-1] == told
        if done:
            break
    assert all(packer.result() for packer in packers)
    assert all(len(c.events) < plain_size(c.events) / 5 for c in store.read({"t1": 0})["t1"])


@pytest.mark.parametrize("store_url", ["memory"], indirect=True)
def test_in_memory_a_long_turn_is_repacked_while_it_is_live(store):
    told = answer(3000)
    start(store)
    write_log(store, [told[n : n + 5] for n in range(0, 2000, 5)])
    finish(store.compact)
    assert sum(len(chunk.events) for chunk in store.read({"t1": 0})["t1"]) < 30 * 2000
    assert replay(store, position=7) == (told[7:2000], "")
    rest = Batch("t1", "me", False, 2000, len(told), pack_events(told[2000:]))
    assert store.write([rest], LONG) == {}
    end(store, at=len(told))
    finish(store.compact)
    assert replay(store)[0][:-1] == told


def test_a_reaped_turn_with_no_events_is_left_as_it_is(store):
    lapse(store)
    reap(store)
    finish(store.compact)
    assert replay(store) == ([], "producer_lost")


def test_a_closed_store_opens_again(store):
    start(store)
    store.close()
    assert store.lookup("t1") == record()


@pytest.mark.filterwarnings("ignore:This process")
def test_a_forked_child_has_connections_of_its_own(store):
    start(store)
    if (child := os.fork()) == 0:
        try:
            start(store, "t2", stream="second")
            same = all(store.lookup("t2").id == "t2" for _ in range(50))
            inherited = store.lookup("t1") is not None
            store.close()
            os._exit(0 if same and inherited == store.shared else 1)
        finally:
            os._exit(2)
    assert all(store.lookup("t1") == record() for _ in range(50))
    assert os.waitpid(child, 0)[1] == 0
    assert store.states(["t1", "t2"]).keys() == ({"t1", "t2"} if store.shared else {"t1"})
