"""Migrating Redis from format 1, and opening format 2. Never edit the samples: add new ones.

A sample has a command on each line, with a character for each byte, and sets no expiry.
"""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from redis import Redis

from essessey_sync import Event, StoreUnavailable
from essessey_sync.stores import RedisEventStore
from essessey_sync.stores.redis import server as server_module
from essessey_sync.stores.turns import key_for
from tests.support.corpus import ROOT
from tests.support.records import LONG, finish
from tests.support.redis_servers import ask
from tests.support.redis_turns import batch, ending, events_of, numbered, record
from tests.support.servers import redis_server
from tests.support.waiting import in_thread

pytestmark = pytest.mark.slow

RELEASE_OF_FORMAT_1 = "9299b81"
ANN = key_for("ann")
COMPLETED, REAPED, UNCLAIMED, ORPHANED = (f"sample-turn-000000000{n}" for n in range(1, 5))


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("formats")) as server:
        yield server


@pytest.fixture
def client(own_server):
    with Redis.from_url(own_server.url) as client:
        client.config_set("maxmemory", 0)
        client.flushall()
        yield client


@pytest.fixture
def store(own_server, client):
    with RedisEventStore(own_server.url) as store:
        yield store


def load(client, format, prefix="essessey"):
    for line in Path(__file__).with_name(format).joinpath("redis.jsonl").read_text().splitlines():
        command, key, *arguments = json.loads(line)
        words = (word.encode("latin-1") for word in arguments)
        client.execute_command(command, key.replace("essessey", prefix), *words)


def add_ended_turns(client, count):
    """Add turns of the owner "many", as format 1 has them."""
    pipeline = client.pipeline(transaction=False)
    for id in map(str, range(count)):
        turn = record(id, "many")
        fields = {"header": json.dumps(turn[:6]), "stream": turn.stream_key, "ttl": 600_000}
        pipeline.hset(f"essessey:turn:{id}", mapping=fields | {"holder": "h", "ending": "ended"})
        chunk = {"events": batch(id, 0, 1).events, "ending": "ended"}
        pipeline.xadd(f"essessey:log:{id}", chunk, "0-1")
        pipeline.set(f"essessey:newest:{turn.stream_key}", id)
    pipeline.execute()


class TestFormat1:
    def test_turns_keep_their_state_and_their_events(self, client, store):
        load(client, "format-1")
        client.sadd("essessey:cancels", UNCLAIMED)
        client.pexpire(f"essessey:turn:{REAPED}", 100_000)
        states = {COMPLETED: "ended", REAPED: "ended", UNCLAIMED: "live", ORPHANED: "overdue"}
        assert store.states(states) == states
        assert [store.lookup(id).ending for id in states] == ["ended", "producer_lost", "", ""]
        assert store.notices().cancelled == [UNCLAIMED]
        assert 0 < client.ttl(f"essessey:{{essessey:format}}:log:{REAPED}") <= 100
        assert store.newest(key_for("ann", "orphaned")).id == ORPHANED
        assert store.claim(UNCLAIMED, "me", LONG).model == "model"
        assert [store.sweep(0, reap=True) for _ in range(2)] == [0, 1]
        logs = [events_of(store.read, id) for id in (COMPLETED, REAPED, ORPHANED)]
        assert [len(log) for log in logs[1:]] == [4, 4]
        finish(store.compact)
        assert [events_of(store.read, id) for id in (COMPLETED, REAPED, ORPHANED)] == logs

    def test_owners_can_be_listed_limited_and_erased(self, client, store):
        load(client, "format-1")
        assert store.create(record("new"), "me", LONG, LONG, owner_limit=2) == "over_limit"
        assert store.create(record("new"), "me", LONG, LONG, owner_limit=3) is None
        newest, *others = (turn.id for turn in store.owned(ANN))
        assert (newest, set(others)) == ("new", {REAPED, UNCLAIMED, ORPHANED})
        assert (len(store.erase(ANN)), len(store.erase(key_for(None)))) == (4, 1)
        assert client.keys("*:log:*") == []

    def test_a_streams_newest_turn_is_listed_before_one_that_is_kept_longer(self, client, store):
        load(client, "format-1")
        client.hset(f"essessey:turn:{REAPED}", "stream", key_for("ann", "orphaned"))
        client.pexpire(f"essessey:turn:{REAPED}", 10**9)
        assert store.owned(ANN)[-1].id == REAPED

    def test_many_stores_migrate_at_once_on_a_full_server(self, own_server, client):
        load(client, "format-1")
        add_ended_turns(client, 1500)
        client.config_set("maxmemory", 1)

        def list_turns():
            with RedisEventStore(own_server.url) as store:
                return len(store.owned(key_for("many")))

        listings = [in_thread(list_turns) for _ in range(4)]
        assert [listing.result(60) for listing in listings] == [1500] * 4
        assert [key for key in client.keys("*") if b"{" not in key] == [b"essessey:format"]
        assert client.get("essessey:format") == b"2"

    def test_a_long_migration_is_an_outage_and_goes_on_where_it_stopped(
        self, client, store, monkeypatch
    ):
        monkeypatch.setattr(server_module, "_MIGRATION_SECONDS", 0)
        load(client, "format-1")
        add_ended_turns(client, 1500)
        with pytest.raises(StoreUnavailable, match="still being migrated"):
            store.lookup("0")
        assert 0 < len(client.keys("essessey:turn:*")) < 1500
        client.hset(
            "essessey:{essessey:format}:migration", "cursor", 2**20 - 1
        )  # As by a failover.
        monkeypatch.undo()
        assert len(store.owned(key_for("many"))) == 1500

    @pytest.mark.parametrize(("ours", "theirs"), [("a", "a:turn"), ("a", "a:ids"), ("[a]*", "ab")])
    def test_another_prefix_is_left_alone(self, own_server, client, ours, theirs):
        load(client, "format-1", theirs)
        before = set(client.keys())
        load(client, "format-1", ours)
        with RedisEventStore(own_server.url, prefix=ours) as store:
            assert len(store.owned(ANN)) == 3
        assert before <= set(client.keys())


RELEASED_WORKER = """
import json, sys, threading
from essessey_sync import Hub, reassemble

url, go_on, seen = sys.argv[1], threading.Event(), {}
producing, following = (Hub(url, lease=1, outage_limit=1) for _ in range(2))

def produce(pub):
    pub.text("old")
    go_on.wait(30)
    pub.text("late")

turn = producing.start(produce, owner="ann", stream_id="s")
source, events = following.get("s", owner="ann").events(), []
while reassemble(events).text != "old":
    events.append(next(source))
print(turn.id, len(events), flush=True)

input()
go_on.set()
message = reassemble([*events, *source])
seen["reader"] = [message.text, message.error.type]
for name, call in {
    "start": lambda: following.start(produce, owner="ann"),
    "get": lambda: following.get("s", owner="ann"),
}.items():
    try:
        call()
    except Exception as error:
        seen[name] = [type(error).__name__, str(error)]
print(json.dumps(seen), flush=True)
"""


def test_a_released_worker_fails_clearly_and_reads_nothing_of_format_2(own_server, store, tmp_path):
    archive = ["git", "-C", ROOT, "archive", RELEASE_OF_FORMAT_1, "essessey_sync"]
    code = subprocess.run(archive, capture_output=True, timeout=60)
    if code.returncode:
        pytest.skip("This checkout does not have the release that wrote format 1.")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=code.stdout, check=True, timeout=60)
    command = [sys.executable, "-c", RELEASED_WORKER, own_server.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as worker:
        try:
            id, stored = in_thread(worker.stdout.readline).result(60).split()
            assert store.newest(key_for("ann", "s")).id == id
            # Its reader is waiting in XREAD for just this position.
            holder = ask(own_server, "HGET", f"essessey:{{essessey:format}}:turn:{id}", "holder")
            assert store.write([ending(id, int(stored))._replace(holder=holder)], LONG) == {}
            finish(store.compact)
            print(file=worker.stdin, flush=True)
            seen = json.loads(in_thread(worker.stdout.readline).result(60))
        finally:
            worker.kill()
    assert seen["reader"] == ["old", "store_unavailable"]
    assert seen["start"] == seen["get"]
    assert seen["get"][0] == "UnsupportedFormat"
    assert "format 2" in seen["get"][1]
    assert len(events_of(store.read, id)) == int(stored) + 1
    assert len(store.owned(ANN)) == 1


class TestFormat2:
    @pytest.fixture(autouse=True)
    def sample(self, client):
        load(client, "format-2")

    def test_ended_turns_are_read_whether_or_not_they_are_repacked(self, store):
        assert store.lookup("packed") == record("packed")._replace(ending="completed", ended_at=1.5)
        for fetch in (store.read, partial(store.follow, timeout=5)):
            assert events_of(fetch, "packed") == numbered(0, 31)
            assert events_of(fetch, "large") == numbered(0, 1, 8200) + numbered(1, 2)
        assert [(debt.turn.id, debt.attempt) for debt in store.take_debts({"on_end": 9}, 9)] == [
            ("large", 2)
        ]

    def test_live_turns_go_on(self, store):
        assert store.notices()[:2] == (["live"], ["sealed"])
        assert store.write([batch("live", 2, 3)], LONG) == {}
        assert store.sweep(LONG, reap=True) == 1
        assert store.lookup("sealed").ending == "completed"
        assert events_of(store.read, "sealed") == numbered(0, 3)

    def test_owners_erasures_and_plain_streams_are_known(self, store):
        assert [turn.id for turn in store.owned(ANN)] == ["live", "sealed", "large", "packed"]
        assert store.newest(record("live").stream_key).recoverable
        assert store.write([batch("erased", 0, 1)], LONG) == {"erased": "erased"}
        assert store.since("plain", None) == ([Event("e", b"{}", "1")], True)
