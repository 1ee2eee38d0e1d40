"""What the Redis store takes of a server's memory, and what it does when there is none left."""

import random
import string
from functools import partial

import pytest
from redis import Redis

from essessey_sync import Event, StoreUnavailable
from essessey_sync.stores import RedisEventStore
from essessey_sync.stores.turns import Chunk, key_for, pack_events, unpack_events
from tests.support.records import LONG, finish
from tests.support.redis_servers import HOST, ask
from tests.support.redis_turns import (
    batch,
    ending,
    events_of,
    gated,
    hubs,
    key_of,
    numbered,
    record,
)
from tests.support.servers import redis_server
from tests.support.turns import published
from tests.support.waiting import in_thread, wait_until

pytestmark = pytest.mark.slow

ANN = key_for("ann")
key = partial(key_of, "app")


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("space"), "--rdbcompression", "no") as server:
        yield server


@pytest.fixture
def server(own_server):
    ask(own_server, "CONFIG", "SET", "maxmemory", 0)
    ask(own_server, "FLUSHALL")
    return own_server


@pytest.fixture
def store(server):
    with RedisEventStore(server.url, prefix="app") as store:
        yield store


def keys(server):
    return set(ask(server, "KEYS", "*")) - {"app:format"}


def fill(server):
    ask(server, "CONFIG", "SET", "maxmemory", 1)


def finished(store, id, owner="ann", **terms):
    store.create(record(id, owner), "me", LONG, LONG)
    assert store.write([ending(id, 0, **terms)], LONG) == {}


def use_every_key(store, ttl):
    """Leave a live turn, an ended one that is half packed, an erased one and a plain stream."""
    for id in ("erased", "ended", "live"):
        store.create(record(id), "me", 0, ttl)
        store.write([batch(id, 0, 1, size=600_000), batch(id, 1, 2, size=600_000)], 0)
    store.write([ending("ended", 2, keep=ttl, on_end=0, recover=LONG)], LONG)
    store._server.run("logs.add_packed", "ended", 0, 1, pack_events(numbered(0, 1)), "", 1)
    store.erase(ANN, record("erased").stream_key)
    store.request_cancel("live")
    store.sweep(LONG, reap=False)
    store.interrupt()
    store.append("plain", Event("e", b"{}", "1"))


class TestAFullServer:
    def test_refuses_only_what_is_new(self, server, store):
        for id in ("live", "lost", "waiting"):
            store.create(record(id), "" if id == "waiting" else "me", 0, LONG)
        fill(server)
        with pytest.raises(StoreUnavailable, match="maxmemory"):
            store.create(record("new"), "me", LONG, LONG)
        with pytest.raises(StoreUnavailable, match="maxmemory"):
            store.append("plain", Event("e", b"{}"))

        assert store.create(record("restored"), "me", LONG, LONG, restoring=True) is None
        assert store.claim("waiting", "me", LONG) == record("waiting")
        assert store.write([batch("live", 0, 2)], LONG) == {}
        store.request_cancel("live")
        assert store.notices().cancelled == ["live"]
        assert store.write([ending("live", 2, on_end=0)], LONG) == {}
        assert [store.sweep(0, reap=True) for _ in range(2)] == [0, 1]
        assert {debt.turn.id for debt in store.take_debts({"on_end": 9}, LONG)} == {"live", "lost"}
        store.settle_debts({("live", "on_end"): None, ("lost", "on_end"): 0})
        assert [debt.attempt for debt in store.take_debts({"on_end": 9}, LONG)] == [2]
        finish(store.compact)
        assert ask(server, "TYPE", key("log:live")) == "hash"
        store.interrupt()
        assert events_of(partial(store.follow, timeout=5), "live") == numbered(0, 3)
        assert len(store.erase(ANN)) == 4

    def test_takes_new_turns_again_once_logs_are_repacked(self, server, store):
        store.create(record("large"), "me", LONG, LONG)
        used = int(ask(server, "INFO", "memory").split("used_memory:")[1].split()[0])
        ask(server, "CONFIG", "SET", "maxmemory", used + 2_000_000)
        for n in range(20):
            assert store.write([batch("large", n, n + 1, size=200_000)], LONG) == {}
        store.write([ending("large", 20)], LONG)
        with pytest.raises(StoreUnavailable, match="maxmemory"):
            store.create(record("new"), "me", LONG, LONG)
        finish(store.compact)
        wait_until(lambda: "lazyfree_pending_objects:0" in ask(server, "INFO", "memory"))
        assert store.create(record("new"), "me", LONG, LONG) is None

    def test_lets_a_hubs_turn_finish_and_runs_no_new_producer(self, server):
        with hubs("app") as hub_on:
            hub, runs = hub_on(server.url), []
            _, producer = gated(hub)
            fill(server)
            with pytest.raises(StoreUnavailable, match="maxmemory"):
                hub.start(runs.append, owner=1)
            producer.open()
            message = hub_on(server.url).get("s", owner=1).result(30)
        assert (message.status, message.text, runs) == ("completed", "onetwo", [])


class TestRepacking:
    def test_a_finished_turn_takes_under_30_bytes_a_token_with_all_its_keys(self, server, store):
        rng = random.Random(0)
        words = ["".join(rng.choices(string.ascii_lowercase, k=4)) + " " for _ in range(500)]
        events = published(lambda pub: [pub.text(word) for word in words])
        for id in map(str, range(20)):
            store.create(record(id), "me", LONG, LONG)
            for n, event in enumerate(events):
                store.write([batch(id, n, n + 1)._replace(events=pack_events([event]))], LONG)
            store.write([ending(id, len(events))], LONG)
        finish(store.compact)
        used = sum(ask(server, "MEMORY", "USAGE", name, "SAMPLES", 0) for name in keys(server))
        assert used / (20 * len(words)) < 30
        assert events_of(store.read, "0")[:-1] == events

    def test_readers_get_the_same_events_while_two_processes_repack(self, server, store):
        store.create(record("t"), "me", LONG, LONG)
        expected = []
        for n, size in enumerate([10, 30_000, 2000] * 150):
            store.write([batch("t", n, n + 1, size)], LONG)
            expected += numbered(n, n + 1, size)
        store.write([ending("t", 450)], LONG)
        expected += numbered(450, 451)
        packers = [in_thread(finish, store.compact) for _ in range(2)]
        while True:
            was_done = all(packer.done() for packer in packers)
            assert events_of(store.read, "t", 7) == expected[7:]
            assert events_of(partial(store.follow, timeout=5), "t") == expected
            if was_done:
                break
        assert all(packer.result() for packer in packers)
        assert ask(server, "TYPE", key("log:t")) == "hash"
        assert not keys(server) & {key("large:t"), key("packing:t"), key("unpacked")}

    def test_a_hole_that_eviction_left_is_not_closed_over(self, server, store):
        store.create(record("t"), "me", LONG, LONG)
        for n, size in enumerate([0, 30_000, 0]):
            store.write([batch("t", n, n + 1, size)], LONG)
        store.write([ending("t", 3)], LONG)
        ask(server, "DEL", key("large:t"))
        finish(store.compact)
        assert events_of(store.read, "t", 2) == numbered(2, 4)
        after_the_hole = store.read({"t": 1})["t"][0]
        assert (after_the_hole.stop, unpack_events(after_the_hole.events)) == (4, numbered(2, 4))

    @pytest.mark.parametrize("size", [8000, 400_000])
    def test_a_long_backlog_comes_in_pages_and_holds_up_no_other_turn(self, store, size):
        for id in ("long", "short"):
            store.create(record(id), "me", LONG, LONG, opening=Chunk(1, batch(id, 0, 1).events))
        store.write([batch("long", n, n + 1, size) for n in range(1, 8_000_000 // size)], LONG)
        for fetch in (store.read, partial(store.follow, timeout=5)):
            page = fetch({"long": 0, "short": 0})
            assert 1e6 < sum(len(chunk.events) for chunk in page["long"]) < 5e6
            assert len(page["short"]) == 1


class TestWhatIsLeft:
    def test_every_key_but_the_format_expires_even_if_no_process_is_left(self, server, store):
        use_every_key(store, LONG)
        kinds = {name.removeprefix(key("")).partition(":")[0] for name in keys(server)}
        assert kinds >= {"turn", "log", "large", "packing", "newest", "owned", "running", "live"}
        assert kinds >= {"cancels", "suspects", "debts", "indebted", "unpacked", "recent", "erased"}
        assert [name for name in keys(server) if ask(server, "PTTL", name) == -1] == []

    def test_an_ended_turns_keys_go_with_it(self, server, store):
        finished(store, "t", keep=0.2, on_end=0)
        wait_until(lambda: keys(server) == {key("recent")})
        assert 0 < ask(server, "TTL", key("recent")) <= 60

    def test_indexes_that_stay_in_use_shed_expired_turns(self, server, store):
        finished(store, "kept", on_lost=0)
        for n in range(30):
            finished(store, str(n), keep=0.01, on_lost=0)  # No process takes this duty.
        wait_until(lambda: not store.states(list(map(str, range(30)))))
        finished(store, "next")
        assert not store.purge()
        finish(store.compact)
        indexes = "debts:on_lost", "indebted", f"owned:{ANN}", f"running:{ANN}", "unpacked", "live"
        assert [ask(server, "ZCARD", key(name)) for name in indexes] == [1, 1, 2, 0, 0, 0]

    def test_no_key_holds_an_erased_owners_text(self, server, store):
        def contents():
            with Redis(HOST, server.port) as client:
                return b"".join(name + (client.dump(name) or b"") for name in client.keys("*"))

        use_every_key(store, LONG)
        sealed = ending("live", 2)._replace(release=False)
        last = sealed.seal.last._replace(events=pack_events([Event("e", b"last words")]))
        store.write([sealed._replace(seal=sealed.seal._replace(last=last))], LONG)
        texts = b'"ann"', b"....", b"last words", ANN.encode()
        assert all(text in contents() for text in texts)
        store.erase(ANN)
        assert not any(text in contents() for text in texts)

    def test_an_owner_with_many_turns_is_listed_and_erased_in_steps(self, store):
        ids = [str(n) for n in range(700)]
        for id in ids:
            store.create(record(id), "me", LONG, LONG)
        assert [turn.id for turn in store.owned(ANN)] == ids[::-1]
        assert store.erase(ANN, record("5").stream_key) == [record("5")]
        assert len(store.erase(ANN)) == 699
        assert set(store.states(ids).values()) == {"erased"}

    def test_an_evicted_turn_does_not_count_against_its_owner(self, server, store):
        store.create(record("evicted"), "me", LONG, LONG)
        assert store.create(record("t"), "me", LONG, LONG, owner_limit=1) == "over_limit"
        ask(server, "DEL", key("turn:evicted"))
        assert store.create(record("t"), "me", LONG, LONG, owner_limit=1) is None
