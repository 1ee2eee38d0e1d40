"""Following a primary that Sentinel watches.

In a planned failover Sentinel promotes a replica and tells the old primary only seconds later.
That one takes writes meanwhile, and then loses them, so its replies alone prove nothing.
"""

import math
import time
from typing import Any, NamedTuple

import redis

from essessey_sync.errors import StoreUnavailable
from essessey_sync.stores.redis.connections import Connections
from essessey_sync.stores.redis.primary import Address, Primary

_CHECK_SECONDS = 1.0
_SILENCE_SECONDS = 30.0  # How long a sentinel that cost a timeout is not asked.


class _View(NamedTuple):
    """What one sentinel says. The highest view is the newest."""

    epoch: int
    has_promoted: bool  # The sentinel that runs a failover knows the new primary first.
    address: Address
    is_promoting: bool


class _Sentinel:
    def __init__(self, pool: Any) -> None:
        primary = Primary(pool)
        self._timeout = primary.timeout
        self.connections = Connections(primary)
        self.silent_until = -math.inf
        self.failure = ""

    def view(self, name: str) -> _View | None:
        started = time.monotonic()
        try:
            reply = self.connections.command("SENTINEL", "MASTER", name)
            is_map = isinstance(reply, dict)  # RESP 3
            state = reply if is_map else dict(zip(reply[::2], reply[1::2], strict=True))
            before = after = state[b"ip"], state[b"port"]
            if in_failover := b"failover_in_progress" in state[b"flags"]:
                after = tuple(self.connections.command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name))
        except (StoreUnavailable, redis.ResponseError) as error:
            self.failure = str(error.__cause__ or error)
            if time.monotonic() - started >= self._timeout:
                self.silent_until = time.monotonic() + _SILENCE_SECONDS
            return None
        epoch, address = int(state[b"config-epoch"]), (after[0].decode(), int(after[1]))
        return _View(epoch, after != before, address, in_failover and after == before)


class WatchedPrimary(Primary):
    """Asks every sentinel, since only one of them knows that a failover has begun.

    It asks for each new connection, and about once a second, so that leases follow the primary.
    While no sentinel answers, the last address stands.
    """

    def __init__(self, pool: Any, manager: Any, name: str) -> None:
        super().__init__(pool)
        is_tls = issubclass(pool.connection_class, redis.SSLConnection)
        self._connection_class = redis.SSLConnection if is_tls else redis.Connection
        self._sentinels = [_Sentinel(client.connection_pool) for client in manager.sentinels]
        self._forced_host = getattr(manager, "_force_master_ip", None)
        self._name = name
        self._address: Address | None = None
        self._next_check = -math.inf

    def connect(self) -> Any:
        self._ask(self._responsive() or self._sentinels)
        if self._address is None:
            failures = "; ".join(sentinel.failure for sentinel in self._sentinels)
            raise redis.ConnectionError(
                f"no sentinel named a primary for {self._name!r}: {failures}"
            )
        return self._open(self._address)

    def is_at(self, connection: Any) -> bool:
        if time.monotonic() >= self._next_check:
            self._ask(self._responsive())
        return (connection.host, connection.port) == self._address

    def is_replacing(self, connection: Any) -> bool:
        views = self._ask(self._responsive())
        return any(view.is_promoting for view in views) or not self.is_at(connection)

    def close(self) -> None:
        for sentinel in self._sentinels:
            sentinel.connections.close()

    def _responsive(self) -> list[_Sentinel]:
        now = time.monotonic()
        return [sentinel for sentinel in self._sentinels if sentinel.silent_until <= now]

    def _ask(self, sentinels: list[_Sentinel]) -> list[_View]:
        self._next_check = time.monotonic() + _CHECK_SECONDS
        views = [view for sentinel in sentinels if (view := sentinel.view(self._name))]
        if views:
            host, port = max(views).address
            self._address = self._forced_host or host, port
        return views
