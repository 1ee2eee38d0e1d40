"""One producer, several destinations."""

import threading

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import Closing, Sink
from essessey_sync.core.queue import EventQueue
from essessey_sync.errors import PartialDelivery, SinkClosed, SlowConsumer


class MultiSink:
    """Emits to every sink, even past a failure, and then raises an ExceptionGroup of failures.

    The group is a `PartialDelivery` if at least one sink took the event. The sinks are called
    under a lock, so that all of them see the same order.
    """

    def __init__(self, *sinks: Sink) -> None:
        self._sinks = sinks
        self._lock = threading.RLock()

    def emit(self, event: Event) -> None:
        failures: list[Exception] = []
        delivered = False
        with self._lock:
            for sink in self._sinks:
                try:
                    sink.emit(event)
                    delivered = True
                except Exception as failure:
                    failures.append(failure)
                    delivered = delivered or isinstance(failure, PartialDelivery)
        if failures:
            group = PartialDelivery if delivered else ExceptionGroup
            raise group(f"{len(failures)} of {len(self._sinks)} sinks failed", failures)


class Broadcast(Closing):
    """A sink that gives each subscriber its own queue, and never waits for one."""

    def __init__(self, maxsize: int = 4096) -> None:
        self._maxsize = maxsize
        self._lock = threading.Lock()  # Guards the three below, and keeps one order for all.
        self._queues: list[EventQueue] = []
        self._sweep_at = 0
        self._closed = False

    def subscribe(self, maxsize: int | None = None) -> EventQueue:
        """Return a source of the events from now on. Close it to leave.

        A reader that falls `maxsize` events behind gets those, and then `SlowConsumer`.
        """
        queue = EventQueue(self._maxsize if maxsize is None else maxsize)
        with self._lock:
            if self._closed:
                queue.close()
            self._queues.append(queue)
            if len(self._queues) > self._sweep_at:  # Only at each doubling, to keep this cheap.
                self._forget_closed()
        return queue

    def emit(self, event: Event) -> None:
        with self._lock:
            if self._closed:
                raise SinkClosed("The broadcast is closed.")
            refused = [queue for queue in self._queues if not queue.offer(event)]
            if refused:
                for queue in refused:
                    queue.close(SlowConsumer("The reader fell behind and its queue overflowed."))
                self._forget_closed()

    def close(self) -> None:
        """End every subscriber's source, after what is queued for it."""
        with self._lock:
            self._closed = True
            for queue in self._queues:
                queue.close()
            self._queues = []

    def _forget_closed(self) -> None:
        self._queues = [queue for queue in self._queues if not queue.closed]
        self._sweep_at = 2 * len(self._queues)
