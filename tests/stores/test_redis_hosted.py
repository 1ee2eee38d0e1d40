"""The Redis store on a cluster, behind Sentinel, and through failovers."""

import secrets
import threading
from contextlib import ExitStack, contextmanager

import pytest
from redis import RedisCluster, Sentinel

from essessey_sync import ConfigurationError, Event, StoreUnavailable, reassemble
from essessey_sync.stores import RedisEventStore
from essessey_sync.stores.turns import key_for
from tests.support.lossy_proxy import LossyProxy
from tests.support.records import LONG
from tests.support.redis_servers import (
    HOST,
    RedisSentinel,
    RedisShards,
    ask,
    is_primary,
    wait_for_replica,
)
from tests.support.redis_turns import batch, ending, follow_and_stop, gated, hubs, record
from tests.support.servers import free_port, redis_server
from tests.support.waiting import in_thread, wait_until

pytestmark = pytest.mark.slow

PATIENT = "socket_timeout=20"  # So that a busy machine does not turn a move into an outage.


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    with RedisSentinel(tmp_path_factory.mktemp("sentinel")) as watched:
        yield watched


@pytest.fixture
def prefix():
    return secrets.token_hex(6)


@pytest.fixture
def hub_on(prefix):
    with hubs(prefix) as make:
        yield make


@contextmanager
def undisturbed(hub_on, url):
    """Check that no request fails in the block, and that a turn and its reader come through it."""
    producing, following, done = hub_on(url), hub_on(url), threading.Event()

    def keep_asking():
        found = {following.get("s", owner=1).id}
        while not done.wait(0.005):
            found.add(following.get("s", owner=1).id)
        return found

    turn, producer = gated(producing)
    source = following.get("s", owner=1).events()
    askers = [in_thread(keep_asking) for _ in range(3)]
    try:
        yield
        assert following.start(lambda pub: pub.text("new"), owner=2).result(30).text == "new"
    finally:
        done.set()
        producer.open()
    assert all(asker.result(30) == {turn.id} for asker in askers)
    message = reassemble(source)
    assert (message.status, message.text) == ("completed", "onetwo")


def refusals(server):
    """How many commands the server has refused."""
    lines = ask(server, "INFO", "stats").split()
    return next(int(line.split(":")[1]) for line in lines if line.startswith("total_error_replies"))


class TestCluster:
    def test_the_url_of_any_node_works_and_all_keys_are_on_one_shard(self, shards, prefix, hub_on):
        first, second, third = shards.nodes[:3]
        follow_and_stop(hub_on(first.url), hub_on(second.url))
        with RedisEventStore(third.url, prefix=prefix) as store:
            store.append("plain", Event("e", b"{}"))
            assert store.since("plain", None) == ([Event("e", b"{}")], True)
        holders = [node for node in (first, second, third) if ask(node, "KEYS", f"{prefix}:*")]
        assert holders == [shards.owner_of(f"{prefix}:format")]

    @pytest.mark.parametrize("protocol", [2, 3])
    def test_the_applications_own_client_works(self, shards, hub_on, protocol):
        port = shards.nodes[0].port
        with RedisCluster(HOST, port, decode_responses=True, protocol=protocol) as client:
            follow_and_stop(hub_on(client), hub_on(client))

    def test_a_clients_address_remap_is_used(self, shards, prefix):
        with ExitStack() as stack:
            proxies = {node.port: stack.enter_context(LossyProxy(node)) for node in shards.nodes}
            client = RedisCluster(
                HOST, shards.nodes[0].port, address_remap=lambda to: (HOST, proxies[to[1]].port)
            )
            with client, RedisEventStore(client, prefix=prefix) as store:
                assert store.lookup("remapped") is None
        assert b"remapped" in b"".join(proxies[shards.owner_of(f"{prefix}:format").port].requests)

    def test_a_url_may_name_several_nodes_in_case_one_is_down(self, shards, prefix):
        url = f"redis://{HOST}:{free_port()},{HOST}:{shards.nodes[1].port}"
        with RedisEventStore(url, prefix=prefix) as store:
            assert store.create(record("t"), "me", LONG, LONG) is None

    def test_several_hosts_that_are_no_cluster_are_refused(self, redis):
        with pytest.raises(ConfigurationError, match="cluster, or sentinels"):
            RedisEventStore(f"{redis.url},{HOST}:{free_port()}").lookup("t")

    def test_a_prefix_may_have_a_hash_tag_but_no_stray_brace(self, shards):
        with RedisEventStore(shards.url, prefix="{shop}") as store:
            assert store.create(record("t"), "me", LONG, LONG) is None
        stray = RedisEventStore(shards.url, prefix="shop}")
        with stray, pytest.raises(ConfigurationError, match="braces"):
            stray.lookup("t")

    def test_a_move_of_the_slot_fails_no_request(self, shards, prefix, hub_on):
        source = shards.owner_of(f"{prefix}:format")

        def until_requests_wait():
            before = refusals(source)
            wait_until(lambda: refusals(source) > before + 5)

        with undisturbed(hub_on, f"{shards.url}?{PATIENT}"):
            shards.move_slot(f"{prefix}:format", until_requests_wait)
        assert ask(source, "KEYS", f"{prefix}:*") == []

    def test_a_long_move_is_an_outage_in_which_nothing_is_half_done(self, shards, prefix):
        ids = [str(n) for n in range(20)]
        batches = [batch(id, 0, 1) for id in ids]

        def write_in_vain():
            for one in batches[:8]:
                with pytest.raises(StoreUnavailable, match=r"moving|in time|Timeout"):
                    hasty.write([one], LONG)

        hasty = RedisEventStore(f"{shards.url}?socket_timeout=0.1", prefix=prefix)
        with hasty, RedisEventStore(shards.url, prefix=prefix) as store:
            for id in ids:
                store.create(record(id), "me", LONG, LONG)
            shards.move_slot(f"{prefix}:format", write_in_vain)
            assert store.write(batches, LONG) == {}

    def test_a_planned_failover_fails_no_request_and_a_dead_primary_is_left_behind(
        self, tmp_path, prefix, hub_on
    ):
        with RedisShards(tmp_path) as shards:
            primary = shards.owner_of(f"{prefix}:format")
            replica = shards.add_replica(primary)
            with undisturbed(hub_on, f"{primary.url}?{PATIENT}"):
                ask(replica, "CLUSTER", "FAILOVER")
                wait_until(lambda: not is_primary(primary))

            with RedisEventStore(replica.url, prefix=prefix) as store:  # It knows only that node.
                store.create(record("t"), "me", LONG, LONG)
                wait_until(lambda: ask(primary, "KEYS", f"{prefix}:*:turn:t"))
                replica.stop()
                ask(primary, "CLUSTER", "FAILOVER", "TAKEOVER")
                for node in shards.nodes[:3]:
                    wait_until(lambda node=node: str(primary.port) in _primaries_known(node))
                assert store.write([batch("t", 0, 1)], LONG) == {}


def _primaries_known(node):
    return str([owner[1] for _, _, owner, *_ in ask(node, "CLUSTER", "SLOTS")])


class TestSentinel:
    def test_the_applications_own_client_works(self, watched, hub_on):
        places = [(HOST, free_port()), (HOST, watched.sentinels[0].port)]
        sentinel = Sentinel(places, sentinel_kwargs={"password": watched.PASSWORD})
        client = sentinel.master_for(watched.NAME, decode_responses=True, db=2)
        follow_and_stop(hub_on(client), hub_on(client))
        with pytest.raises(ConfigurationError, match="master_for"):
            RedisEventStore(sentinel.slave_for(watched.NAME))

    def test_an_unknown_name_is_reported_without_the_password(self, watched):
        with pytest.raises(StoreUnavailable, match="primary for 'other': No such master") as raised:
            RedisEventStore(watched.url.replace(watched.NAME, "other")).lookup("t")
        assert watched.PASSWORD not in str(raised.value)

    def test_leases_follow_a_planned_failover_before_the_old_primary_steps_down(
        self, watched, prefix, hub_on
    ):
        old, new = sorted(watched.nodes, key=is_primary, reverse=True)
        with RedisEventStore(watched.url, prefix=prefix) as store:
            store.create(record("t"), "me", LONG, LONG)

            def writes_reach_the_new_primary():
                store.write([batch("t", 0, 1)], LONG)
                return ask(new, "KEYS", f"{prefix}:*:log:t")

            with undisturbed(hub_on, f"{watched.url}&{PATIENT}"):
                wait_until(lambda: set(ask(old, "KEYS", "*")) <= set(ask(new, "KEYS", "*")))
                watched.fail_over()
                wait_until(lambda: "connected_slaves:0" in ask(old, "INFO", "replication"))
                wait_until(writes_reach_the_new_primary, interval=0.1)
                assert is_primary(old)  # For some seconds yet.

    def test_no_ending_start_stop_or_erasure_is_left_on_a_replaced_primary(self, tmp_path):
        with RedisSentinel(tmp_path) as watched, ExitStack() as stack:
            old, new = watched.nodes
            url = f"{watched.url}&{PATIENT}"
            a, b, c, d = (stack.enter_context(RedisEventStore(url)) for _ in range(4))
            for store, id in ((a, "ends"), (b, "other"), (c, "stops"), (d, "erased")):
                store.create(record(id, owner=id), "me", LONG, LONG)
            wait_until(lambda: ask(new, "KEYS", "*:turn:erased"))
            failover = in_thread(watched.fail_over)
            wait_until(lambda: "connected_slaves:0" in ask(old, "INFO", "replication"))
            calls = [
                in_thread(a.write, [ending("ends", 0)], LONG),
                in_thread(b.create, record("starts"), "me", LONG, LONG),
                in_thread(c.request_cancel, "stops"),
                in_thread(d.erase, key_for("erased")),
            ]
            for call in [*calls, failover]:
                call.result(30)
            store = stack.enter_context(RedisEventStore(new.url))
            states = {"ends": "ended", "starts": "live", "erased": "erased"}
            assert (store.states(states), store.notices().cancelled) == (states, ["stops"])

    def test_the_store_goes_on_while_the_sentinels_are_down(self, watched, prefix):
        with RedisEventStore(watched.url, prefix=prefix) as store, ExitStack() as stack:
            store.create(record("t"), "me", LONG, LONG)
            for sentinel in watched.sentinels:
                sentinel.stop()
                stack.callback(sentinel.start)
            store.close()
            assert store.write([ending("t", 0)], LONG) == {}

    def test_a_silent_sentinel_is_waited_for_once(self, watched, prefix):
        with LossyProxy(watched.sentinels[0]) as proxy:
            proxy.is_silent = True
            url = watched.url.replace(str(watched.sentinels[0].port), str(proxy.port))
            with RedisEventStore(f"{url}&socket_timeout=1", prefix=prefix) as store:
                for id in "abc":
                    assert store.create(record(id), "me", LONG, LONG) is None
        assert proxy.connections == 1


class TestOneAddress:
    def test_no_request_fails_when_the_primary_behind_it_becomes_a_replica(self, tmp_path, hub_on):
        with ExitStack() as stack:
            old = stack.enter_context(redis_server(tmp_path, "--repl-diskless-sync-delay", 0))
            new = stack.enter_context(redis_server(tmp_path, "--replicaof", HOST, old.port))
            wait_for_replica(old)
            endpoint = stack.enter_context(LossyProxy(old))
            with undisturbed(hub_on, f"{endpoint.url}?{PATIENT}"):
                ask(old, "FAILOVER", "TO", HOST, new.port)
                wait_until(lambda: "READONLY" in ask(old, "INFO", "errorstats"))
                endpoint.point_at(new)

    def test_a_server_that_stays_a_replica_is_an_outage(self, tmp_path):
        with redis_server(tmp_path, "--replicaof", HOST, free_port()) as replica:
            store = RedisEventStore(f"{replica.url}?socket_timeout=1")
            with pytest.raises(StoreUnavailable, match="is a replica"):
                store.lookup("t")
