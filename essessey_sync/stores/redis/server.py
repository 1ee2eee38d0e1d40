"""Commands to Redis over a few connections, whatever the client's own settings."""

import hashlib
import threading
from collections import deque
from contextlib import suppress
from importlib.resources import files
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlencode

from essessey_sync.core.extras import needs_extra
from essessey_sync.core.process import PerProcess
from essessey_sync.errors import ConfigurationError, StoreUnavailable
from essessey_sync.stores.base import FORMAT_VERSION, unsupported_format

if TYPE_CHECKING:
    from redis import Redis

TIMEOUT = 2.0
_MAX_CONNECTIONS = 6
_FORMAT_ERROR = "ESSESSEY_FORMAT "
# The settings of a client that are not about how to reach its server.
_IGNORED_SETTINGS = "retry", "encoding", "decode_responses", "health_check", "maint", "orig_"


class _Pool:
    def __init__(self) -> None:
        self.permits = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        self.idle: deque[Any] = deque()


class Server:
    """Makes its own connections as the client would, anew in each process, and reads them raw.

    That way the client's decoding, reply shapes, retries and pool size cannot change what we see,
    repeat an append or make anyone wait, and every wait has a timeout.
    """

    def __init__(self, client: "str | Redis", prefix: str | None) -> None:
        with needs_extra("redis"):
            import redis

        self._errors = redis.exceptions
        if isinstance(client, str):
            url, _, query = client.partition("?")
            options = dict(parse_qsl(query))
            prefix = prefix or options.get("prefix")
            options.pop("prefix", None)
            try:
                client = redis.Redis.from_url(f"{url}?{urlencode(options)}")
            except ValueError as error:  # Its text may quote a part of the password.
                raise ConfigurationError(
                    f"The Redis URL is not valid ({type(error).__name__})."
                ) from None
        if not isinstance(client, redis.Redis):
            raise ConfigurationError(
                f"Expected a URL or a redis.Redis client, and got {type(client).__name__}. "
                "Async and Cluster clients are not supported."
            )
        self.prefix = f"{prefix or 'essessey'}:"
        self._connection_class: Any = client.connection_pool.connection_class
        self._settings = {
            name: value
            for name, value in client.connection_pool.connection_kwargs.items()
            if not name.startswith(_IGNORED_SETTINGS)
        }
        for name in ("socket_timeout", "socket_connect_timeout"):
            self._settings[name] = self._settings.get(name) or TIMEOUT
        self._client = client  # A Sentinel's connections need its pool alive.
        self._pool = PerProcess(_Pool)
        self._script = files(__package__).joinpath("store.lua").read_bytes()
        self._script_hash = hashlib.sha1(self._script, usedforsecurity=False).hexdigest()

    def run(self, operation: str, *arguments: object, repeatable: bool = True) -> Any:
        """Run an operation of store.lua."""
        head = "EVALSHA", self._script_hash, 0, self.prefix, FORMAT_VERSION, operation
        return self.command(*head, *arguments, repeatable=repeatable)

    def command(self, *words: object, block: float = 0, repeatable: bool = True) -> Any:
        pool = self._pool.get()
        if not pool.permits.acquire(timeout=TIMEOUT):
            raise StoreUnavailable("Redis is too slow: all of the store's connections are busy.")
        try:
            idle = self._take_idle(pool)
            try:
                return self._exchange(pool, idle, words, block)
            except (self._errors.ConnectionError, self._errors.TimeoutError) as error:
                self.close()  # Whatever cut this connection off has probably cut the others too.
                # Silence on a new connection is an outage, and not worth a second wait.
                if not repeatable or (
                    idle is None and isinstance(error, self._errors.TimeoutError)
                ):
                    raise
            return self._exchange(pool, None, words, block)
        except (self._errors.RedisError, OSError) as error:
            if _FORMAT_ERROR in str(error):
                raise unsupported_format(str(error).partition(_FORMAT_ERROR)[2]) from None
            raise StoreUnavailable(f"The Redis store failed: {error}") from error
        finally:
            pool.permits.release()

    def close(self) -> None:
        """Close the connections that are not in use."""
        if (pool := self._pool.peek()) is not None:
            with suppress(IndexError):
                while True:
                    pool.idle.pop().disconnect()

    def _take_idle(self, pool: _Pool) -> Any:
        """Return a connection that the server has not closed, or None."""
        with suppress(IndexError):
            while True:
                connection = pool.idle.pop()
                with suppress(self._errors.RedisError, OSError):
                    if not connection.can_read(0):
                        return connection
                connection.disconnect()
        return None

    def _exchange(self, pool: _Pool, idle: Any, words: tuple[object, ...], block: float) -> Any:
        connection = idle or self._connection_class(**self._settings)
        try:
            if idle is None:
                connection.connect()
            try:
                reply = self._ask(connection, words, block)
            except self._errors.NoScriptError:
                reply = self._ask(connection, ("EVAL", self._script, *words[2:]), block)
        except BaseException:
            connection.disconnect()  # A reply may still be on its way.
            raise
        pool.idle.append(connection)
        return reply

    def _ask(self, connection: Any, words: tuple[object, ...], block: float) -> Any:
        connection.send_command(*words)
        if block and not connection.can_read(block + self._settings["socket_timeout"]):
            raise self._errors.TimeoutError("no reply came in time")
        return connection.read_response(disable_decoding=True)


def milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))
