"""Commands to Redis over a few connections, which follow the primary when it moves."""

import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

import redis

from essessey_sync.core.process import PerProcess
from essessey_sync.errors import StoreUnavailable
from essessey_sync.stores.redis.primary import TIMEOUT, Primary

_MAX_CONNECTIONS = 6
_MOVE_PAUSE_SECONDS = 0.05
# With these the server says that it ran nothing, because it is no longer the primary or the slot
# is on its way to another. Which of them have a class depends on the version of redis-py.
_MOVE_CODES = "MOVED ", "ASK ", "TRYAGAIN ", "UNBLOCKED ", "MASTERDOWN "
_MOVE_ERRORS = (
    redis.ReadOnlyError,
    redis.exceptions.AskError,  # MovedError is one too.
    redis.exceptions.TryAgainError,
    redis.exceptions.MasterDownError,
)


class _Pool:
    def __init__(self) -> None:
        self.permits = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        self.idle: deque[Any] = deque()


class Connections:
    """Makes its own connections, anew in each process, and reads them raw.

    That way the client's decoding, reply shapes, retries and pool size cannot change what we see,
    repeat an append or make anyone wait, and every wait has a timeout.
    """

    def __init__(self, primary: Primary) -> None:
        self._primary = primary
        self._pool = PerProcess(_Pool)

    def command(
        self, *words: object, block: float = 0, repeatable: bool = True, lasting: bool = False
    ) -> Any:
        """Raises `redis.ResponseError` for the server's refusal, and else `StoreUnavailable`.

        `block` is how long the server may wait. `repeatable` allows a retry after a lost reply.
        A `lasting` command is repeated until no planned failover can lose it.
        """
        pool = self._pool.get()
        if not pool.permits.acquire(timeout=TIMEOUT):
            raise StoreUnavailable("Redis is too slow: all of the store's connections are busy.")
        try:
            return self._ask_primary(pool, words, block, repeatable, lasting)
        except redis.ResponseError:
            raise
        except (redis.RedisError, OSError) as error:
            raise failure(error) from error
        finally:
            pool.permits.release()

    def close(self) -> None:
        """Close the connections that are not in use."""
        self._primary.close()
        if (pool := self._pool.peek()) is not None:
            with suppress(IndexError):
                while True:
                    pool.idle.pop().disconnect()

    def _ask_primary(
        self, pool: _Pool, words: tuple[object, ...], block: float, may_repeat: bool, lasting: bool
    ) -> Any:
        deadline = time.monotonic() + block + self._primary.timeout
        pause = 0.0
        while True:
            idle = self._take_idle(pool)
            try:
                connection = idle or self._primary.connect()
                reply = self._exchange(pool, connection, words, block)
                if not (lasting and self._primary.is_replacing(connection)):
                    return reply
                move = "Sentinel is promoting a replica."
            except (redis.ConnectionError, redis.TimeoutError) as error:
                self.close()  # Whatever cut this connection off has probably cut the others too.
                # Silence on a new connection is an outage, and not worth a second wait.
                if not may_repeat or (idle is None and isinstance(error, redis.TimeoutError)):
                    raise
                may_repeat = False
                continue
            except redis.ResponseError as error:
                move = str(error)
                if not (isinstance(error, _MOVE_ERRORS) or move.startswith(_MOVE_CODES)):
                    raise
                self.close()
            if pause and time.monotonic() > deadline:
                raise StoreUnavailable(
                    f"Redis is a replica, is failing over or is moving a slot: {move}"
                )
            time.sleep(pause)
            pause = _MOVE_PAUSE_SECONDS

    def _take_idle(self, pool: _Pool) -> Any:
        """Return a connection to the primary that the server has not closed, or None."""
        with suppress(IndexError):
            while True:
                connection = pool.idle.pop()
                with suppress(redis.RedisError, OSError):
                    if self._primary.is_at(connection) and not connection.can_read(0):
                        return connection
                connection.disconnect()
        return None

    def _exchange(
        self, pool: _Pool, connection: Any, words: tuple[object, ...], block: float
    ) -> Any:
        try:
            connection.send_command(*words)
            if block and not connection.can_read(block + self._primary.timeout):
                raise redis.TimeoutError("no reply came in time")
            reply = connection.read_response(disable_decoding=True)
        except redis.ResponseError:
            pool.idle.append(connection)
            raise
        except BaseException:
            connection.disconnect()  # A reply may still be on its way.
            raise
        pool.idle.append(connection)
        return reply


def failure(error: Exception) -> StoreUnavailable:
    return StoreUnavailable(f"The Redis store failed: {error}")
