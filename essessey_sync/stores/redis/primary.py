"""Connecting to the server that takes the store's writes, alone or in a cluster."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import redis
from redis.crc import key_slot

from essessey_sync.errors import ConfigurationError

Address = tuple[str, int]

TIMEOUT = 2.0
_NODES_TO_TRY = 3  # For one connection. Each can take a timeout.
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
        self._settings = {
            name: value
            for name, value in pool.connection_kwargs.items()
            if not name.startswith(_IGNORED_SETTINGS)
        }
        for name in ("socket_timeout", "socket_connect_timeout"):
            self._settings[name] = self._settings.get(name) or TIMEOUT
        self.timeout: float = self._settings["socket_timeout"]

    def connect(self) -> Any:
        return self._open()

    def is_at(self, connection: Any) -> bool:
        """Whether an open connection still leads to the primary, as far as anyone has said."""
        return True

    def is_replacing(self, connection: Any) -> bool:
        """Whether a failover may lose what this connection has just written."""
        return False

    def close(self) -> None:
        """Close any idle connections that finding the primary needed."""

    def _open(self, address: Address | None = None) -> Any:
        place = {"host": address[0], "port": address[1]} if address else {}
        connection = self._connection_class(**self._settings | place)
        connection.connect()
        return connection


class SlotOwner(Primary):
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
