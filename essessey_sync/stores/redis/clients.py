"""From a URL or an application's client to the way to its primary."""

from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from redis.sentinel import Sentinel, SentinelConnectionPool

from essessey_sync.errors import ConfigurationError
from essessey_sync.stores.redis.primary import Primary, SlotOwner
from essessey_sync.stores.redis.sentinel import WatchedPrimary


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
        return SlotOwner(pool, seeds, key, cluster.nodes_manager.address_remap)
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
    return WatchedPrimary(pool, pool.sentinel_manager, pool.service_name)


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
        return SlotOwner(pool, addresses, key) if len(places) > 1 else _from_pool(pool, key)
    shared = {k: v for k, v in pool.connection_kwargs.items() if k.startswith(("socket_", "ssl_"))}
    access = {"password": password, "ssl": parts.scheme == "rediss"}
    return WatchedPrimary(pool, Sentinel(addresses, sentinel_kwargs=shared | access), name)


def _from_pool(pool: Any, key: str) -> Primary:
    settings = pool.connection_kwargs
    if "host" not in settings:  # A Unix socket, for example.
        return Primary(pool)
    return SlotOwner(pool, [(settings["host"], int(settings.get("port", 6379)))], key)
