"""Commands to Redis over a few connections, whatever the client's own settings."""

import hashlib
import threading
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


class Server:
    """Borrows connections from the client's pool, and reads their replies raw.

    That way the client's decoding, reply shapes and retries cannot change what we see or repeat
    an append. redis-py's pool starts afresh after a fork.
    """

    def __init__(self, client: "str | Redis", prefix: str | None) -> None:
        with needs_extra("redis"):
            import redis

        self._errors = redis.exceptions
        self._owns_client = isinstance(client, str)
        if isinstance(client, str):
            url, _, query = client.partition("?")
            options = dict(parse_qsl(query))
            prefix = prefix or options.get("prefix")
            options.pop("prefix", None)
            try:
                client = redis.Redis.from_url(
                    f"{url}?{urlencode(options)}",
                    socket_timeout=TIMEOUT,
                    socket_connect_timeout=TIMEOUT,
                )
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
        self._pool: Any = client.connection_pool
        self._permits = PerProcess(lambda: threading.BoundedSemaphore(_MAX_CONNECTIONS))
        self._script = files(__package__).joinpath("store.lua").read_bytes()
        self._script_hash = hashlib.sha1(self._script, usedforsecurity=False).hexdigest()

    def run(self, operation: str, *arguments: object, repeatable: bool = True) -> Any:
        """Run an operation of store.lua."""
        head = "EVALSHA", self._script_hash, 0, self.prefix, FORMAT_VERSION, operation
        return self.command(*head, *arguments, repeatable=repeatable)

    def command(self, *words: object, block: float = 0, repeatable: bool = True) -> Any:
        permits = self._permits.get()
        if not permits.acquire(timeout=TIMEOUT):
            raise StoreUnavailable("Redis is too slow: all of the store's connections are busy.")
        try:
            try:
                return self._exchange(words, block)
            except self._errors.NoScriptError:
                return self._exchange(("EVAL", self._script, *words[2:]), block)
            except self._errors.ConnectionError:
                if not repeatable:
                    raise
                return self._exchange(words, block)
        except (self._errors.RedisError, OSError) as error:
            if _FORMAT_ERROR in str(error):
                raise unsupported_format(str(error).partition(_FORMAT_ERROR)[2]) from None
            raise StoreUnavailable(f"The Redis store failed: {error}") from error
        finally:
            permits.release()

    def _exchange(self, words: tuple[object, ...], block: float) -> Any:
        connection = self._pool.get_connection()
        try:
            connection.send_command(*words)
            if not connection.can_read(block + max(TIMEOUT, connection.socket_timeout or 0)):
                raise TimeoutError("no reply came in time")
            return connection.read_response(disable_decoding=True)
        except self._errors.NoScriptError:
            raise
        except BaseException:
            connection.disconnect()  # A reply may still be on its way.
            raise
        finally:
            self._pool.release(connection)

    def close(self) -> None:
        if self._owns_client:
            self._pool.disconnect(inuse_connections=False)


def milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))
