"""nats-py, with its silent failures made loud. All of this runs on one event loop."""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from essessey_sync.core.extras import needs_extra
from essessey_sync.errors import ConfigurationError, TransportError
from essessey_sync.nats.backlog import Backlog
from essessey_sync.nats.envelope import Headers, own_headers

with needs_extra("nats"):
    from nats.aio.client import Client as NatsPyClient
    from nats.aio.msg import Msg
    from nats.aio.subscription import Subscription
    from nats.errors import Error

logger = logging.getLogger(__name__)

NatsError = Error

# By its own defaults nats-py gives up after two minutes, and takes six to notice a dead peer.
_DEFAULTS: dict[str, Any] = {
    "max_reconnect_attempts": -1,
    "reconnect_time_wait": 0.5,
    "ping_interval": 15,
}
_TAKEN = {"self", "servers", "error_cb", "disconnected_cb", "reconnected_cb", "closed_cb"}
_OVER_THE_LIMIT = "maximum subscriptions exceeded"
_TICK_SECONDS = 0.5
_ROUND_TRIP_SECONDS = 3600  # The caller's own timeout comes first.


class Listener(Protocol):
    """A subscriber. It must never wait, and is unsubscribed once it has ended."""

    @property
    def ended(self) -> bool: ...

    def on_message(self, subject: str, data: bytes, headers: Headers | None) -> None: ...

    def on_disconnect(self) -> None: ...

    def on_tick(self) -> None: ...

    def end(self, error: Exception | None) -> None: ...


def check_options(options: dict[str, Any]) -> None:
    allowed = inspect.signature(NatsPyClient.connect).parameters.keys() - _TAKEN
    if refused := options.keys() - allowed:
        raise ConfigurationError(
            f"connect() does not take {', '.join(sorted(refused))}. It takes the options of "
            "nats-py's connect(), except its error, disconnect, reconnect and close callbacks."
        )


class _NatsPy(NatsPyClient):
    """nats-py, with two of its methods replaced."""

    subscribing = 0  # How many subscriptions wait for the server's answer.
    refusals = 0

    @staticmethod
    def _parse_header_lines(raw: bytes) -> Headers:
        """Headers are much of what nats-py spends on a message, so ours go a short way."""
        return own_headers(raw) or NatsPyClient._parse_header_lines(raw)

    async def _process_err(self, err_msg: str) -> None:
        """nats-py hangs up over one subscription too many, though the server would go on."""
        # After a reconnect nobody waits, and nothing tells which readers would hear no more.
        if self.subscribing and _OVER_THE_LIMIT in err_msg:
            self.refusals += 1
        else:
            await super()._process_err(err_msg)


class Client:
    """Sends a backlog and feeds listeners. `on_answer` is called once the first try is over."""

    def __init__(
        self,
        urls: list[str],
        options: dict[str, Any],
        backlog: Backlog,
        on_answer: Callable[[], None],
    ) -> None:
        self.nats = _NatsPy()
        self.has_connected = False
        self.last_error = "it did not answer in time"
        self.confirmed = 0  # How many of the backlog's messages a flush has accounted for.
        self.work = asyncio.Event()
        self._urls = urls
        self._options = _DEFAULTS | options
        self._backlog = backlog
        self._on_answer = on_answer
        self._failed_tries = 0
        self._logged: deque[str] = deque(maxlen=16)
        self._server_said_why = False
        self._sent = 0
        self._refusal: str | None = None  # Why a message was dropped since the last flush.
        self._listeners: dict[Listener, Subscription] = {}
        self._changed = asyncio.Event()  # Connected, or sent more.
        self._gave_up = asyncio.Event()

    async def run(self) -> None:
        """Connect and serve. Returns only if nats-py gives up."""
        try:
            await self.nats.connect(
                self._urls,
                error_cb=self._on_error,
                disconnected_cb=self._on_disconnect,
                reconnected_cb=self._on_reconnect,
                closed_cb=self._on_close,
                **self._options,
            )
        except Exception as error:
            await self._on_error(error)
            return
        self.has_connected = True
        self._on_answer()
        tasks = [asyncio.create_task(self._send()), asyncio.create_task(self._tick())]
        try:
            await self._gave_up.wait()
        finally:
            for task in tasks:
                task.cancel()

    async def close(self, error: Exception) -> None:
        for listener in self._listeners:
            listener.end(error)
        with suppress(Exception):  # It writes to a socket that may be dead.
            await self.nats.close()

    async def flush(self) -> None:
        target = self._backlog.added
        await self._until(lambda: self._sent >= target and self.nats.is_connected)
        await self._round_trip()
        self.confirmed = max(self.confirmed, target)
        refusal, self._refusal = self._refusal, None
        if refusal is not None:
            raise TransportError(f"NATS refused a message: {refusal}")

    async def settle(self) -> None:
        """Flush, but leave a refusal for the next `flush` to raise."""
        target = self._backlog.added
        await self._until(lambda: self._sent >= target or not self.nats.is_connected)
        await self._round_trip()
        if self._refusal is None:
            self.confirmed = max(self.confirmed, target)

    async def subscribe(self, subject: str, listener: Listener) -> None:
        async def on_message(message: Msg) -> None:
            listener.on_message(message.subject, message.data, message.headers)

        await self._until(lambda: self.nats.is_connected)
        refusals = self.nats.refusals
        self.nats.subscribing += 1
        try:
            # At its limits nats-py drops messages. Nothing piles up there, as listeners never wait.
            self._listeners[listener] = await self.nats.subscribe(
                subject, cb=on_message, pending_msgs_limit=0, pending_bytes_limit=0
            )
            await self._round_trip()
        finally:
            self.nats.subscribing -= 1
        if self.nats.refusals > refusals:  # The server does not say which, so all that wait fail.
            await self.unsubscribe(listener)
            raise TransportError(f"NATS refused the subscription: {_OVER_THE_LIMIT}")
        if listener.ended and self._denies(subject, self.last_error):
            raise TransportError(f"NATS refused the subscription: {self.last_error}")

    async def unsubscribe(self, listener: Listener) -> None:
        if (subscription := self._listeners.pop(listener, None)) is not None:
            with suppress(NatsError):
                await subscription.unsubscribe()

    async def _send(self) -> None:
        nats = self.nats
        while not nats.is_closed:
            await self.work.wait()
            self.work.clear()
            messages = self._backlog.take()
            for subject, data, headers, size in messages:
                if not nats.is_connected:
                    await self._until(lambda: nats.is_connected)
                try:
                    if size > nats.max_payload:  # Another server has taken over.
                        raise ValueError("a message is over this server's max_payload")
                    await nats.publish(subject, data, headers=headers)
                except Exception as error:
                    self._refusal = self._note(error)
            self._sent += len(messages)
            self._backlog.release()
            self._changed.set()

    async def _tick(self) -> None:
        while not self.nats.is_closed:
            await asyncio.sleep(_TICK_SECONDS)
            for listener in list(self._listeners):
                listener.on_tick()
                if listener.ended:
                    await self.unsubscribe(listener)

    async def _round_trip(self) -> None:
        reconnects = self.nats.stats["reconnects"]
        for _ in range(2):  # The first PING can overtake what nats-py has buffered.
            if self.nats.is_connected:
                await self.nats.flush(_ROUND_TRIP_SECONDS)
        if not self.nats.is_connected or self.nats.stats["reconnects"] != reconnects:
            raise TransportError("The NATS connection dropped before the server answered.")

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _note(self, error: BaseException) -> str:
        text = str(error) or type(error).__name__
        if text not in self._logged:  # A retry loop repeats itself.
            self._logged.append(text)
            logger.warning("NATS: %s", text)
        # A server that turns us away then hangs up, which says less than its words did.
        if not (
            self._server_said_why and isinstance(error, ConnectionResetError | BrokenPipeError)
        ):
            self.last_error = text
            self._server_said_why = isinstance(error, NatsError)
        return text

    @staticmethod
    def _denies(subject: str, error: str) -> bool:
        return f'permissions violation for subscription to "{subject.lower()}"' in error

    async def _on_error(self, error: Exception) -> None:
        text = self._note(error)
        if not self.has_connected:
            self._failed_tries += 1
            if self._failed_tries >= len(self._urls):
                self._on_answer()
        elif "permissions violation for publish" in text:
            self._refusal = text
        else:
            for listener, subscription in self._listeners.items():
                if self._denies(subscription.subject, text):
                    listener.end(TransportError(f"NATS refused the subscription: {text}"))

    async def _on_disconnect(self) -> None:
        if not self.nats.is_closed:
            logger.warning("The NATS connection dropped. Reconnecting.")
            self._backlog.set_moving(False)
            self._changed.set()
            for listener in self._listeners:
                listener.on_disconnect()

    async def _on_reconnect(self) -> None:
        logger.info("The NATS connection is back.")
        self._logged.clear()
        self._backlog.set_moving(True)
        self._changed.set()

    async def _on_close(self) -> None:
        if self.nats.last_error is not None:
            self._note(self.nats.last_error)
        self._gave_up.set()
