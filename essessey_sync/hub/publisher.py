"""The publisher of a hub's turn, and the order in which that turn ends."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import Sink
from essessey_sync.errors import TurnTooLarge
from essessey_sync.hub import verdicts
from essessey_sync.hub.lease import Lease
from essessey_sync.hub.log import TurnLog
from essessey_sync.message import wire
from essessey_sync.message.parsed import ParsedStream
from essessey_sync.message.publisher import Context, Producer, Publisher

logger = logging.getLogger(__name__)

OnFinish = Callable[[ParsedStream], object]


class Job(NamedTuple):
    """What the application asked for."""

    produce: Producer
    sinks: Sequence[Sink] = ()
    on_finish: OnFinish | None = None
    max_duration: float | None = None


class HubPublisher(Publisher):
    """Ends the turn in this order, once, on the thread that ends it:

    `on_finish`, the last events to the store, the store's answer to the sinks, then to readers.
    """

    def __init__(self, lease: Lease, job: Job, max_bytes: int, context: Context) -> None:
        self._save_failure: BaseException | None = None
        self._lease = lease
        self._on_finish = job.on_finish
        self._output = _Output(lease.log, job.sinks, max_bytes)
        super().__init__(
            self._output,
            stream_id=lease.record.stream_id,
            message_id=lease.record.message_id,
            model=lease.record.model,
            context=context,
            epoch=lease.record.id,
            on_ending=self._conclude,
        )

    def raise_if_not_saved(self) -> None:
        if self._save_failure is not None:
            raise self._save_failure

    def _conclude(self, ending: wire.Ending) -> None:
        try:
            ending = self._save(ending)
            self._output.held = []
            self.send_ending(ending)
            self._lease.finish(self._output.held)
            for event in self._lease.wait_for_outcome():
                self._output.tell_sinks(event)
        finally:  # On a main thread, a signal's exception can come at any step.
            self._lease.release(otherwise=verdicts.INTERRUPTED)

    def _save(self, ending: wire.Ending) -> wire.Ending:
        """Run `on_finish`, and return how the turn ends after it."""
        if self._on_finish is None or self._lease.is_lost():  # Then `on_lost` has the turn.
            return ending
        try:
            with self.context():
                self._on_finish(self.preview(ending))
        except BaseException as failure:
            logger.exception("on_finish failed for turn %s.", self._lease.record.id)
            self._save_failure = failure
            return wire.Ending(error=wire.public_error(failure))
        return ending


class _Output:
    """The publisher's sink.

    It does not refer to the publisher, because a cycle would keep the whole turn in memory until
    a full garbage collection, and in a large application those are thousands of turns apart.
    """

    def __init__(self, log: TurnLog, sinks: Sequence[Sink], max_bytes: int) -> None:
        self.held: list[Event] | None = None  # The last events, once they are being made.
        self._log = log
        self._sinks = list(sinks)
        self._max_bytes = self._room = max_bytes

    def emit(self, event: Event) -> None:
        if self.held is not None:
            self.held.append(event)
            return
        self._room -= len(event.data)
        if self._room < 0:
            raise TurnTooLarge(f"The answer is over the limit of {self._max_bytes} bytes.")
        self._log.append(event)
        if self._sinks:
            self.tell_sinks(event)

    def tell_sinks(self, event: Event) -> None:
        for sink in self._sinks:
            try:
                sink.emit(event)
            except Exception:
                logger.exception("A sink of turn %s failed, and gets no more.", self._log.turn_id)
                self._sinks = [other for other in self._sinks if other is not sink]
