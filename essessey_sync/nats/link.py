"""The thread that runs one NATS client, and the blocking calls into it."""

import asyncio
import atexit
import logging
import os
import selectors
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from essessey_sync.core.threads import start_thread
from essessey_sync.errors import EventTooLarge, TransportError
from essessey_sync.nats.backlog import Backlog
from essessey_sync.nats.client import Client, Listener, NatsError
from essessey_sync.nats.envelope import Headers

logger = logging.getLogger(__name__)

# An epoll set is shared with forked children, who could then empty it. A poll has no such state.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_HEADER_FRAME = len("NATS/1.0\r\n\r\n")
_HEADER_LINE = len(": \r\n")
_SETTLE_SECONDS = 2.0
_CLOSE_SECONDS = 1.0


class Link:
    """Its daemon thread starts with it, and ends at `stop` or when nats-py gives up.

    The thread does not cross a fork, so a child makes a link of its own.
    """

    def __init__(
        self, urls: list[str], options: dict[str, Any], timeout: float, max_pending_bytes: int
    ) -> None:
        self.ended = False
        self._timeout = timeout
        self._pid = os.getpid()
        self._answered = threading.Event()  # The first try to connect is over.
        self._backlog = Backlog(max_pending_bytes, timeout, self._wake)
        self._client = Client(urls, options, self._backlog, self._answered.set)
        self._loop = asyncio.SelectorEventLoop(_Selector())
        self._stopping = asyncio.Event()
        self._last_flush_seconds = timeout
        self._undelivered: TransportError | None = None
        self._thread = start_thread("nats", self._run)
        atexit.register(self._flush_at_exit)

    @property
    def connected(self) -> bool:
        return self._client.nats.is_connected and not self.ended

    def publish(self, subject: str, data: bytes, headers: Headers | None) -> None:
        if not self._client.has_connected:
            self._await_first_connection()
        size = len(data)
        if headers:  # nats-py leaves these out of its check, and the server then hangs up.
            text = "".join([*headers, *headers.values()])
            size += _HEADER_FRAME + _HEADER_LINE * len(headers) + len(text.encode())
        if size > (limit := self._client.nats.max_payload):
            raise EventTooLarge(
                f"A message of {size} bytes is over the NATS server's max_payload of {limit}."
            )
        self._backlog.add((subject, data, headers, size))

    def subscribe(self, subject: str, listener: Listener) -> None:
        self._await_first_connection()
        try:
            self._call(self._client.subscribe(subject, listener), self._timeout)
        except BaseException:
            listener.end(None)
            raise

    def unsubscribe(self, listener: Listener) -> None:
        self._soon(lambda: self._loop.create_task(self._client.unsubscribe(listener)))

    def flush(self, timeout: float) -> None:
        self._await_first_connection()
        self._call(self._client.flush(), timeout)

    def settle(self) -> None:
        if self.connected:
            with suppress(TransportError):
                self._call(self._client.settle(), min(self._timeout, _SETTLE_SECONDS))

    def stop(self, timeout: float) -> None:
        """Have the thread flush and end. It does not wait, so a finalizer may call it."""
        self._last_flush_seconds = timeout
        self._soon(self._stopping.set)

    def close(self, timeout: float) -> None:
        self.stop(timeout)
        self._thread.join(timeout + 3 * _CLOSE_SECONDS)
        if self._undelivered is not None:
            raise self._undelivered

    def _await_first_connection(self) -> None:
        self._answered.wait(self._timeout)
        self._answered.set()  # Later calls fail at once, while the thread keeps trying.
        if not self._client.has_connected:
            raise TransportError(f"Could not connect to NATS: {self._client.last_error}")

    def _call(self, coroutine: Coroutine[Any, Any, None], timeout: float) -> None:
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except RuntimeError:
            coroutine.close()
            raise TransportError("The NATS connection is closed.") from None
        try:
            future.result(timeout)
        except (CancelledError, NatsError):
            raise TransportError("The NATS connection is closed.") from None
        except TimeoutError:
            future.cancel()
            raise TransportError(f"NATS did not answer within {timeout:g} s.") from None

    def _soon(self, callback: Callable[[], object]) -> None:
        if os.getpid() == self._pid:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(callback)

    def _wake(self) -> None:
        self._soon(self._client.work.set)

    def _flush_at_exit(self) -> None:
        # Not a close, because a later exit hook may still have a turn to end.
        if os.getpid() == self._pid and self._client.confirmed < self._backlog.added:
            try:
                self.flush(self._timeout)
            except TransportError as error:
                logger.warning("Messages may be lost at exit. %s", error)

    # On the thread

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self.ended = True
            self._answered.set()
            atexit.unregister(self._flush_at_exit)
            self._loop.close()

    async def _serve(self) -> None:
        client = self._client
        running = asyncio.create_task(client.run())
        stopping = asyncio.create_task(self._stopping.wait())
        await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
        self.ended = True
        self._backlog.close()
        gave_up = running.done()
        cause = f": {client.last_error}" if gave_up else "."
        if client.confirmed < self._backlog.added:
            await self._flush_for_the_last_time(0 if gave_up else self._last_flush_seconds)
        running.cancel()
        closed = TransportError(f"The NATS connection was closed{cause}")
        await asyncio.wait([asyncio.create_task(client.close(closed))], timeout=_CLOSE_SECONDS)
        for _ in range(10):  # nats-py swallows a cancellation here and there.
            if not (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
                break
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=_CLOSE_SECONDS / 10)

    async def _flush_for_the_last_time(self, timeout: float) -> None:
        try:
            await asyncio.wait_for(self._client.flush(), timeout)
        except (TimeoutError, TransportError, NatsError) as error:
            count = self._backlog.added - self._client.confirmed
            cause = error if isinstance(error, TransportError) else "NATS did not answer."
            self._undelivered = TransportError(f"Up to {count or 1} messages are lost. {cause}")
            logger.warning("%s", self._undelivered)
