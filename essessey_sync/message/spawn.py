"""A turn for one reader, with no store."""

import inspect
import threading
from contextlib import AbstractContextManager, nullcontext, suppress

from essessey_sync.core.event import Event
from essessey_sync.core.process import PerProcess
from essessey_sync.core.protocols import BATCH_LIMIT, WaitingSource
from essessey_sync.core.queue import EventQueue
from essessey_sync.core.threads import carried_variables, start_thread
from essessey_sync.errors import SinkClosed
from essessey_sync.message import wire
from essessey_sync.message.publisher import Context, Producer, Publisher

_running: PerProcess[set[Publisher]] = PerProcess(set)


class SpawnedTurn(WaitingSource):
    """The source that `spawn` returns.

    The first read starts its one thread, which ends when the producer returns.
    """

    def __init__(
        self, produce: Producer, maxsize: int, stream_id: object, message_id: str | None, model: str
    ) -> None:
        self._variables = carried_variables()
        self._context: AbstractContextManager[object] = nullcontext()
        self._produce = produce
        self._queue = EventQueue(maxsize)
        self._pub = Publisher(self, stream_id=stream_id, message_id=message_id, model=model)
        self._first_read = threading.Lock()  # Never released, so only one thread is started.

    def use_context(self, context: Context) -> None:
        """Have the producer and its tools enter a framework's context."""
        self._pub.context, self._context = context, context()

    def emit(self, event: Event) -> None:
        try:
            self._queue.emit(event)
        except SinkClosed:  # The reader has left, and the turn is already cancelled or ending.
            return
        if event.event in wire.TERMINAL:
            self._queue.close()

    def get_batch(self, timeout: float | None = None, limit: int = BATCH_LIMIT) -> list[Event]:
        if self._first_read.acquire(blocking=False):
            start_thread("spawn", lambda: self._variables.run(self._run))
        return self._queue.get_batch(timeout, limit)

    def close(self) -> None:
        """Cancel the turn, unless it has ended."""
        self._first_read.acquire(blocking=False)
        # The queue closes once the turn is marked cancelled, to free a producer that waits on it.
        with suppress(Exception), self._pub.on_cancel(self._queue.close):
            self._pub.cancel()
        self._queue.close()

    def _run(self) -> None:
        _running.get().add(self._pub)
        try:
            with suppress(Exception), self._pub, self._context:  # The publisher logs any failure.
                call_producer(self._produce, self._pub)
        finally:
            _running.get().discard(self._pub)


def running_publishers() -> set[Publisher]:
    """Return those of this process's spawned turns, for a server that has to end them."""
    return _running.get().copy()


def spawn(
    produce: Producer,
    *,
    stream_id: object = None,
    message_id: str | None = None,
    model: str = "",
    maxsize: int = 1024,
) -> SpawnedTurn:
    """Return a source that runs `produce(pub)` on a thread from its first read on.

    The producer waits while the reader is `maxsize` events behind. Closing the source cancels it.
    """
    check_producer(produce)
    return SpawnedTurn(produce, maxsize, stream_id, message_id, model)


_NOT_PLAIN = (
    "The producer must be a plain function that takes the publisher and calls it, as in "
    "`def produce(pub): pub.text('Hi')`, not {}."
)


def check_producer(produce: object) -> None:
    """Refuse early what would otherwise end as an empty answer."""
    if not callable(produce):
        raise TypeError(_NOT_PLAIN.format(f"a {type(produce).__name__}"))
    if inspect.iscoroutinefunction(produce) or inspect.isasyncgenfunction(produce):
        raise TypeError(_NOT_PLAIN.format("an async function"))
    if inspect.isgeneratorfunction(produce):
        raise TypeError(_NOT_PLAIN.format("a generator"))


def call_producer(produce: Producer, pub: Publisher) -> None:
    result = produce(pub)
    if isinstance(result, str) and result and not pub.snapshot().blocks:
        raise TypeError(_NOT_PLAIN.format("one that returns its text"))
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
        raise TypeError(_NOT_PLAIN.format(f"one that returns a {type(result).__name__}"))
