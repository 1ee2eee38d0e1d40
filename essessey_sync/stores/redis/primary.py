"""Connecting to the server that takes the store's writes: alone, in a cluster, or by Sentinel."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from redis.crc import key_slot
from redis.sentinel import MasterNotFoundError, Sentinel, SentinelConnectionPool

from essessey_sync.errors import ConfigurationError

Address = tuple[str, int]

TIMEOUT = 2.0
_NODES_TO_TRY = 3  # For one connection. Each can take a timeout.
_SENTINEL_CHECK_SECONDS = 1.0
_SENTINEL_OUTAGE_SECONDS = 30.0
# The settings of a client that are not about how to reach its server.
_IGNORED_SETTINGS = (
    *("retry", "encoding", "decode_responses", "health_check", "maint", "orig_", "oss_cluster"),
    *("cache", "connection_pool"),
)


class Primary:
    """Connects as the client would, but with timeouts and without its retries or decoding.

    Any thread may call it. A race only repeats a question to a server, so there is no lock.
    """

    def __init__(self, pool: Any) -> None:
        self._connection_class = pool.connection_class
        self._settings = _settings_of(pool)
        self.timeout: float = self._settings["socket_timeout"]

    def connect(self) -> Any:
        return self._open()

    def is_at(self, connection: Any) -> bool:
        """Whether an open connection still leads to the primary, as far as anyone has said."""
        return True

    def close(self) -> None:
        """Close any idle connections that finding the primary needed."""

    def _open(self, address: Address | None = None) -> Any:
        place = {"host": address[0], "port": address[1]} if address else {}
        connection = self._connection_class(**self._settings | place)
        connection.connect()
        return connection


class _SlotOwner(Primary):
    """Asks a node which one serves the store's slot. A server that is in no cluster is used."""

    def __init__(
        self,
        pool: Any,
        seeds: Sequence[Address],
        key: str,
        remap: Callable[[Address], Address] | None = None,
    ) -> None:
        super().__init__(pool)
        self._seeds = seeds
        self._nodes = list(seeds)  # In the order in which to ask them.
        self._slot = key_slot(key.encode())
        self._remap = remap or (lambda address: address)

    def connect(self) -> Any:
        *earlier, last = self._nodes[:_NODES_TO_TRY]
        for node in earlier:
            with suppress(redis.ConnectionError, redis.TimeoutError):
                return self._connect_through(node)
        return self._connect_through(last)

    def _connect_through(self, node: Address) -> Any:
        self._nodes = sorted(self._nodes, key=lambda other: other == node)  # Last, if it fails.
        connection = self._open(node)
        try:
            owner = self._ask_for_owner(connection, node)
        except BaseException:
            connection.disconnect()
            raise
        if owner == node:
            return connection
        connection.disconnect()
        return self._open(owner)

    def _ask_for_owner(self, connection: Any, node: Address) -> Address:
        connection.send_command("CLUSTER", "SLOTS")
        try:
            ranges = connection.read_response(disable_decoding=True)
        except redis.ResponseError as error:
            if len(self._seeds) > 1:
                raise ConfigurationError(
                    f"Several Redis hosts must be a cluster, or sentinels with ?sentinel=<name>, "
                    f"and {node[0]}:{node[1]} answered CLUSTER SLOTS with: {error}"
                ) from None
            return node
        owner, nodes = node, []
        for first, last, *servers in ranges:
            # An empty host means the one that was asked.
            found = [
                self._remap(((host or b"").decode() or node[0], port)) for host, port, *_ in servers
            ]
            nodes += found
            if first <= self._slot <= last:
                owner = found[0]
        self._nodes = list(dict.fromkeys([node, *nodes, *self._seeds]))
        return owner


class _SentinelMaster(Primary):
    """Asks the sentinels for each connection, and about once a second.

    After a planned failover the old primary takes writes for several more seconds, and then loses
    them. Leases that were renewed only there would lapse on the new one.
    """

    def __init__(self, pool: Any, sentinel: Any, name: str) -> None:
        super().__init__(pool)
        is_tls = issubclass(pool.connection_class, redis.SSLConnection)
        self._connection_class = redis.SSLConnection if is_tls else redis.Connection
        self._sentinel = _with_clients(sentinel, map(_with_timeouts, sentinel.sentinels))
        self._name = name
        self._address: Address | None = None
        self._next_check = -math.inf

    def connect(self) -> Any:
        self._check()
        if self._address is None:
            raise redis.ConnectionError(
                f"no sentinel named a primary for {self._name!r}. Check that name, and the "
                "sentinels' addresses and password."
            )
        return self._open(self._address)

    def is_at(self, connection: Any) -> bool:
        if time.monotonic() >= self._next_check:
            self._check()
        return (connection.host, connection.port) == self._address

    def close(self) -> None:
        for client in self._sentinel.sentinels:
            client.connection_pool.disconnect(inuse_connections=False)

    def _check(self) -> None:
        """Sentinels that are down leave the address as it was, and are not waited for often."""
        started = time.monotonic()
        self._next_check = started + _SENTINEL_OUTAGE_SECONDS
        # Discovery reorders the list of sentinels, and two threads that shared it could drop one.
        sentinel = _with_clients(self._sentinel, self._sentinel.sentinels)
        with suppress(MasterNotFoundError):  # Its text may show a sentinel's password.
            self._address = sentinel.discover_master(self._name)
        self._sentinel = sentinel
        waited = time.monotonic() - started
        if self._address is None or waited < self.timeout:
            self._next_check = started + _SENTINEL_CHECK_SECONDS


def split_prefix(url: str) -> tuple[str, str | None]:
    """Return a URL without its `prefix` option, and that option."""
    start, _, query = url.partition("?")
    options = dict(parse_qsl(query))
    prefix = options.pop("prefix", None)
    return f"{start}?{urlencode(options)}", prefix


def primary_of(client: object, key: str) -> Primary:
    """Return the way to the server that holds `key`. Nothing is opened yet."""
    if isinstance(client, str):
        try:
            return _from_url(client, key)
        except ValueError as error:  # Its text may quote a part of the password.
            raise ConfigurationError(
                f"The Redis URL is not valid ({type(error).__name__})."
            ) from None
    if isinstance(client, redis.RedisCluster):
        cluster: Any = client
        seeds = [(node.host, node.port) for node in cluster.get_nodes()]
        pool = cluster.get_redis_connection(cluster.get_default_node()).connection_pool
        return _SlotOwner(pool, seeds, key, cluster.nodes_manager.address_remap)
    if not isinstance(client, redis.Redis):
        raise ConfigurationError(
            "Expected a URL, a redis.Redis or a redis.RedisCluster client, and got "
            f"{type(client).__name__}. Async clients are not supported."
        )
    pool = client.connection_pool
    if not isinstance(pool, SentinelConnectionPool):
        return _from_pool(pool, key)
    if not pool.is_master:
        raise ConfigurationError("The store writes, so it needs Sentinel's master_for().")
    return _SentinelMaster(pool, pool.sentinel_manager, pool.service_name)


def _from_url(url: str, key: str) -> Primary:
    parts = urlsplit(url)
    credentials, at, hosts = parts.netloc.rpartition("@")
    options = dict(parse_qsl(parts.query))
    name, password = options.pop("sentinel", None), options.pop("sentinel_password", None)
    first, *_ = places = hosts.split(",")
    pool: Any = redis.ConnectionPool.from_url(
        f"{parts.scheme}://{credentials}{at}{first}{parts.path}?{urlencode(options)}"
    )
    addresses = [
        (place.hostname or "localhost", place.port or (26379 if name else 6379))
        for place in (urlsplit(f"//{place}") for place in places)
    ]
    if not name:
        return _SlotOwner(pool, addresses, key) if len(places) > 1 else _from_pool(pool, key)
    shared = {k: v for k, v in pool.connection_kwargs.items() if k.startswith(("socket_", "ssl_"))}
    access = {"password": password, "ssl": parts.scheme == "rediss"}
    return _SentinelMaster(pool, Sentinel(addresses, sentinel_kwargs=shared | access), name)


def _from_pool(pool: Any, key: str) -> Primary:
    settings = pool.connection_kwargs
    if "host" not in settings:  # A Unix socket, for example.
        return Primary(pool)
    return _SlotOwner(pool, [(settings["host"], int(settings.get("port", 6379)))], key)


def _settings_of(pool: Any) -> dict[str, Any]:
    settings = {
        name: value
        for name, value in pool.connection_kwargs.items()
        if not name.startswith(_IGNORED_SETTINGS)
    }
    for name in ("socket_timeout", "socket_connect_timeout"):
        settings[name] = settings.get(name) or TIMEOUT
    return settings


def _with_clients(sentinel: Any, clients: Iterable[redis.Redis]) -> Any:
    sentinel = copy.copy(sentinel)
    sentinel.sentinels = list(clients)
    return sentinel


def _with_timeouts(client: redis.Redis) -> redis.Redis:
    pool = client.connection_pool
    return redis.Redis.from_pool(redis.ConnectionPool(pool.connection_class, **_settings_of(pool)))
