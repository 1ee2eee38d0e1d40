"""What is particular to the Redis store."""

import secrets
import socket
import subprocess
from contextlib import ExitStack, closing

import pytest
from redis import BlockingConnectionPool, Redis
from redis import asyncio as async_redis

from essessey_sync import (
    CannotResume,
    ConfigurationError,
    Event,
    Hub,
    StoreUnavailable,
    UnsupportedFormat,
    reassemble,
)
from essessey_sync.stores import RedisEventStore
from essessey_sync.stores.redis import primary
from essessey_sync.stores.turns import TurnRecord
from tests.support.lossy_proxy import LossyProxy
from tests.support.redis_servers import ask
from tests.support.redis_turns import follow_and_stop, gated, hubs, key_of
from tests.support.servers import free_port, program, redis_server
from tests.support.turns import Gated, rich_turn
from tests.support.waiting import in_thread, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def prefix():
    return secrets.token_hex(6)


@pytest.fixture
def client(redis):
    with Redis.from_url(redis.url, decode_responses=True) as client:
        yield client


@pytest.fixture
def proxy(redis):
    with LossyProxy(redis) as proxy:
        yield proxy


@pytest.fixture
def own_server(tmp_path):
    with redis_server(tmp_path) as server:
        yield server


@pytest.fixture
def hub_on(prefix):
    with hubs(prefix) as make:
        yield make


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(primary, "TIMEOUT", 1)


class TestKeys:
    def test_apps_with_their_own_prefixes_share_a_server_and_nothing_else(self, own_server, hub_on):
        first, second = hub_on(f"{own_server.url}?prefix=a", None), hub_on(own_server.url, "a:é b")
        turn, producer = gated(first)
        assert second.find("s", owner=1) is None
        second.run(turn.id, lambda pub: 1 / 0)
        follow_and_stop(second, hub_on(own_server.url, "a:é b"))
        producer.open()
        assert turn.result(30).status == "completed"
        with Redis.from_url(own_server.url) as client:
            assert {key[:2] for key in client.keys("*")} == {b"a:"}

    def test_a_newer_format_is_refused(self, redis, client, prefix, hub_on):
        client.set(f"{prefix}:format", 3)
        with pytest.raises(UnsupportedFormat, match=r"format 3.*Upgrade"):
            hub_on(redis.url).start(rich_turn, owner=1)
        assert client.keys(f"{prefix}:*") == [f"{prefix}:format"]


class TestClients:
    @pytest.mark.parametrize(
        "settings",
        [
            {"decode_responses": True},
            {"protocol": 2},
            {"protocol": 3},
            {"protocol": 3, "legacy_responses": False, "decode_responses": True},
            {"protocol": 2, "legacy_responses": False},
            {"encoding": "utf-16", "health_check_interval": 1, "db": 3},
        ],
        ids=str,
    )
    def test_the_applications_own_client_works(self, redis, prefix, hub_on, settings):
        with Redis("127.0.0.1", redis.port, **settings) as client:
            follow_and_stop(hub_on(client), hub_on(client))
            event = Event("é", bytes(range(256)), "1")
            with RedisEventStore(client, prefix=prefix) as store:
                store.append("s", event)
                assert store.since("s", None) == ([event], True)

    def test_the_applications_pool_is_left_to_it(self, redis, hub_on):
        pool = BlockingConnectionPool.from_url(redis.url, max_connections=1, timeout=0.1)
        with Redis.from_pool(pool) as client:
            taken = pool.get_connection()
            follow_and_stop(hub_on(client), hub_on(client))
            pool.release(taken)
            assert client.ping()

    @pytest.mark.usefixtures("short_timeout")
    def test_a_client_with_no_timeout_cannot_make_the_hub_wait_for_ever(self):
        with socket.create_server(("127.0.0.1", 0)) as mute:
            store = RedisEventStore(Redis(*mute.getsockname(), socket_timeout=None))
            assert isinstance(in_thread(store.since, "s", None).exception(20), StoreUnavailable)

    def test_a_unix_socket_works(self, tmp_path_factory, hub_on):
        folder = tmp_path_factory.mktemp("unix")
        with redis_server(folder, "--unixsocket", folder / "s"):
            follow_and_stop(*(hub_on(f"unix://{folder}/s?db=2") for _ in range(2)))

    def test_a_user_who_may_touch_only_the_prefix_is_enough(self, own_server, prefix, hub_on):
        rights = f"on >secret ~{prefix}:* +@all -@dangerous -cluster"
        ask(own_server, "ACL", "SETUSER", "app", *rights.split())
        url = f"redis://app:secret@127.0.0.1:{own_server.port}"
        follow_and_stop(hub_on(url), hub_on(url))

    @pytest.mark.parametrize("hosts", ["127.0.0.1:port", "127.0.0.1:1,127.0.0.1:port", "[::1"])
    def test_a_bad_url_is_refused_without_showing_its_password(self, hosts):
        with pytest.raises(ConfigurationError, match="not valid") as raised:
            RedisEventStore(f"redis://:secret@{hosts}")
        assert "secret" not in str(raised.value)

    def test_an_async_client_is_refused(self):
        with pytest.raises(ConfigurationError, match="Async"):
            RedisEventStore(async_redis.Redis())

    def test_tls_works_and_checks_the_certificate(self, tmp_path, hub_on):
        key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
        request += " -addext subjectAltName=IP:127.0.0.1"
        command = [program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
        subprocess.run(command, check=True, capture_output=True)
        options = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
        with ExitStack() as stack:
            options += ["--tls-auth-clients", "no", "--requirepass", "p@ss"]
            stack.enter_context(redis_server(tmp_path, *options))
            url = f"rediss://:p%40ss@127.0.0.1:{port}"
            trusting = f"{url}?ssl_ca_certs={certificate}"
            follow_and_stop(*(stack.enter_context(closing(Hub(trusting))) for _ in range(2)))
            with pytest.raises(StoreUnavailable, match="CERTIFICATE_VERIFY_FAILED") as raised:
                RedisEventStore(url).since("s", None)
        assert "ss@" not in str(raised.value)


class TestLostReplies:
    @pytest.mark.usefixtures("short_timeout")
    @pytest.mark.parametrize("hang_up", [True, False], ids=["hang-up", "silence"])
    def test_a_create_and_a_claim_still_take_effect_once(self, proxy, prefix, hang_up):
        record = TurnRecord("turn", "key", "owner", "stream", "message", "model")
        with RedisEventStore(proxy.url, prefix=prefix) as store:
            assert store.lookup("turn") is None
            proxy.lose_reply(to=b"create", hang_up=hang_up)
            proxy.lose_reply(to=b"claim", hang_up=hang_up)
            assert store.create(record, "", 600, 600) is None
            assert store.claim("turn", "me", 600) == record
        assert proxy.losses == []

    def test_on_lost_is_called_once_although_the_sweep_got_no_answer(self, proxy, hub_on):
        lost = []
        hub = hub_on(proxy.url, lease=1, claim_timeout=0.01, on_lost=lost.append)
        proxy.lose_reply(to=b"sweep", holding=b":1\r\n")
        first = hub.create(owner=1)
        wait_until(lambda: lost)
        second = hub.create(owner=1)
        wait_until(lambda: len(lost) > 1)
        assert ([turn.id for turn in lost], proxy.losses) == ([first.id, second.id], [])

    def test_an_append_is_not_repeated(self, proxy, prefix):
        event = Event("e", b"{}")
        with RedisEventStore(proxy.url, prefix=prefix) as store:
            proxy.lose_reply(to=b"append")
            with pytest.raises(StoreUnavailable):
                store.append("s", event)
            assert store.since("s", None) == ([event], True)


class TestAServerThatForgets:
    def test_a_turn_that_runs_here_is_still_found(self, own_server, hub_on):
        hub = hub_on(own_server.url, lease=600)  # So that it is not written again yet.
        turn, _ = gated(hub)
        with Redis.from_url(own_server.url) as client:
            client.flushall()
        assert hub.get("s", owner=1).id == turn.id

    def test_a_turn_goes_on_after_a_return_to_before_its_claim(self, own_server, hub_on):
        hub, producer, saved = hub_on(own_server.url), Gated(), []
        turn = hub.create(owner=1, stream_id="s")
        with Redis.from_url(own_server.url) as client:
            client.save()
        turn.start(producer, on_finish=saved.append)
        wait_until(lambda: producer.waiting.is_set() and not hub.stats()["store_backlog"])
        own_server.stop()
        own_server.start()
        producer.open()
        assert [turn.result(30)] == saved
        assert hub_on(own_server.url).get("s", owner=1).result(30).text == "onetwo"

    def test_an_evicted_log_is_written_again_or_cannot_be_resumed(
        self, redis, client, prefix, hub_on
    ):
        turn, producer = gated(hub_on(redis.url))
        source = hub_on(redis.url).get("s", owner=1).events()
        assert client.delete(key_of(prefix, f"log:{turn.id}"))
        producer.open()
        assert reassemble(source).text == "onetwo"
        assert client.delete(key_of(prefix, f"log:{turn.id}"))
        with pytest.raises(CannotResume):
            hub_on(redis.url).get("s", owner=1).events()
