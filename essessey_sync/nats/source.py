"""NATS messages to events."""

import time
from collections.abc import Callable

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import BATCH_LIMIT, WaitingSource
from essessey_sync.core.queue import EventQueue
from essessey_sync.errors import ConfigurationError, EssesseyError, EventsLost, SlowConsumer
from essessey_sync.nats import envelope
from essessey_sync.nats.connection import NatsConnection
from essessey_sync.nats.sequencer import Sequencer


class NatsSource(WaitingSource):
    """The first turn that is seen on `prefix`. It is subscribed once it is constructed.

    With `many_turns` it goes on until it is closed, and gives one whole turn after another.

    A loss is raised after the events before it: `SlowConsumer` for a reader that falls `maxsize`
    events behind, and `EventsLost` for a gap or for `idle_timeout` seconds of silence, which is
    all that shows of a lost ending. With `many_turns`, silence between turns is fine.
    """

    def __init__(
        self,
        conn: NatsConnection,
        prefix: envelope.Prefix,
        *,
        many_turns: bool = False,
        idle_timeout: float | None = 300.0,
        maxsize: int = 100_000,
    ) -> None:
        if not isinstance(conn, NatsConnection):
            raise TypeError(
                f"Expected what essessey_sync.nats.connect(url) returns, not {type(conn).__name__}."
            )
        if maxsize < 1 or (idle_timeout is not None and not idle_timeout > 0):
            raise ConfigurationError("maxsize and idle_timeout must be positive.")
        self.prefix = envelope.spell_prefix(prefix)
        self._conn = conn  # Dropping it would close it.
        self._queue = EventQueue(maxsize)
        listener = _Listener(self._queue, many_turns, idle_timeout, maxsize)
        self._unsubscribe: Callable[[], None] = conn.subscribe(f"{self.prefix}.*", listener)

    def get_batch(self, timeout: float | None = None, limit: int = BATCH_LIMIT) -> list[Event]:
        return self._queue.get_batch(timeout, limit)

    def close(self) -> None:
        """Unsubscribe. The connection stays open."""
        self._queue.close()
        self._unsubscribe()


class _Listener:
    """Fills the queue. Only the connection's thread calls it."""

    def __init__(
        self, queue: EventQueue, many_turns: bool, idle_timeout: float | None, maxsize: int
    ) -> None:
        self._queue = queue
        self._many_turns = many_turns
        self._idle_timeout = idle_timeout
        self._sequencer = Sequencer(self._deliver, many_turns, maxsize)
        self._heard_at = time.monotonic()

    @property
    def ended(self) -> bool:
        return self._queue.closed

    def on_message(self, subject: str, data: bytes, headers: envelope.Headers | None) -> None:
        try:
            self._sequencer.take(*envelope.read(subject, data, headers))
        except EssesseyError as loss:
            self.end(loss)
        if self._sequencer.done:
            self.end(None)

    def on_disconnect(self) -> None:
        try:
            self._sequencer.disconnected()
        except EventsLost as loss:
            self.end(loss)

    def on_tick(self) -> None:
        if self._idle_timeout is None or (self._many_turns and self._sequencer.current is None):
            return
        if time.monotonic() - self._heard_at > self._idle_timeout:
            self.end(
                EventsLost(
                    f"No event came for {self._idle_timeout:g} s (idle_timeout): "
                    "the producer is gone, or its messages were lost."
                )
            )

    def end(self, error: Exception | None) -> None:
        self._queue.close(error)

    def _deliver(self, event: Event) -> None:
        self._heard_at = time.monotonic()
        if not self._queue.offer(event):
            raise SlowConsumer("The reader fell behind NATS and its queue overflowed.")
