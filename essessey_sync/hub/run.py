"""A turn that this process has claimed, from its first event to its ending."""

import copy
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import Sink
from essessey_sync.errors import TurnCancelled, TurnTooLarge
from essessey_sync.hub import verdicts
from essessey_sync.hub.lease import Lease
from essessey_sync.hub.settings import Settings
from essessey_sync.turn import wire
from essessey_sync.turn.parsed import ErrorInfo, ParsedStream
from essessey_sync.turn.publisher import Context, Producer, Publisher
from essessey_sync.turn.spawn import call_producer

logger = logging.getLogger(__name__)

OnFinish = Callable[[ParsedStream], object]


class Job(NamedTuple):
    """What the application asked for."""

    produce: Producer
    sinks: Sequence[Sink] = ()
    on_finish: OnFinish | None = None
    max_duration: float | None = None


class Run:
    """Runs the producer, and ends the turn in this order, once, on the thread that ends it:

    `on_finish`, the last events to the store, the store's answer to the sinks, then to readers.
    """

    def __init__(self, lease: Lease, job: Job, settings: Settings, context: Context) -> None:
        self.lease = lease
        self.deadline = time.monotonic() + (job.max_duration or settings.max_duration)
        self.over = threading.Event()
        self._job = job
        self._log = lease.log
        self._context = context
        self._max_bytes = self._room = settings.max_turn_bytes
        self._sinks = list(job.sinks)
        self._held: list[Event] | None = None  # The last events, once they are being made.
        self._save_failure: Exception | None = None
        # Each is taken for good by the first caller.
        self._launching = threading.Lock()
        self._stopping = threading.Lock()
        self.pub = _HubPublisher(self, context)

    def emit(self, event: Event) -> None:
        if self._held is not None:
            self._held.append(event)
            return
        self._room -= len(event.data)
        if self._room < 0:
            raise TurnTooLarge(f"The answer is over the limit of {self._max_bytes} bytes.")
        self._log.append(event)
        if self._sinks:
            self._tell_sinks(event)

    def launch(self) -> None:
        """Start the producer's thread, unless it has started or the turn was stopped."""
        self._log.on_first_read = None
        if self._launching.acquire(blocking=False):
            try:
                start_thread("producer", self._produce_quietly)
            except RuntimeError:
                logger.exception("There is no thread to be had for turn %s.", self._log.turn_id)
                self.pub.cancel(verdicts.NO_ROOM)

    def give_up(self) -> None:
        """Fail the turn if its producer has not been launched."""
        if self._launching.acquire(blocking=False):
            self.stop(verdicts.ROLLED_BACK)

    def produce_here(self) -> None:
        """Run the producer on this thread, and raise what it or `on_finish` raised."""
        try:
            with self.pub, self._context():
                call_producer(self._job.produce, self.pub)
        except TurnCancelled:
            pass
        finally:
            self.over.wait()  # Another thread may be ending the turn. The keeper bounds this.
        if self._save_failure is not None:
            raise self._save_failure

    def stop(self, error: ErrorInfo | None = None) -> bool:
        """End the turn on a new thread, since that runs user code. False if there is none."""
        if self._stopping.acquire(blocking=False):
            self._launching.acquire(blocking=False)
            try:
                start_thread("stop", lambda: self.pub.cancel(error))
            except RuntimeError:
                self._stopping.release()
                return False
        return True

    def abandon(self, error: ErrorInfo) -> None:
        """Free the readers of a turn whose ending is stuck, in user code or on the store."""
        self.lease.decide(verdicts.unrecorded(error))
        self._release_readers()

    def save(self, message: Callable[[], ParsedStream]) -> ErrorInfo | None:
        """Run `on_finish`, and return the turn's error if it raises."""
        if self._job.on_finish is None or self.lease.was_reaped():  # Then `on_lost` has the turn.
            return None
        try:
            with self._context():
                self._job.on_finish(message())
        except Exception as failure:
            logger.exception("on_finish failed for turn %s.", self._log.turn_id)
            self._save_failure = failure
            return wire.public_error(failure)
        return None

    def conclude(self, make_last_events: Callable[[], None]) -> None:
        self._held = []
        make_last_events()
        self.lease.finish(self._held)
        for event in self.lease.wait_for_outcome():
            self._tell_sinks(event)
        self._release_readers()

    def _release_readers(self) -> None:
        self._log.on_first_read = None
        self.lease.release()
        self.over.set()

    def _produce_quietly(self) -> None:
        with suppress(Exception):  # It has been logged, and the turn has its error.
            self.produce_here()

    def _tell_sinks(self, event: Event) -> None:
        for sink in self._sinks:
            try:
                sink.emit(event)
            except Exception:
                logger.exception("A sink of turn %s failed, and gets no more.", self._log.turn_id)
                self._sinks = [other for other in self._sinks if other is not sink]


class _HubPublisher(Publisher):
    def __init__(self, run: Run, context: Context) -> None:
        record = run.lease.record
        super().__init__(
            run,
            stream_id=record.stream_id,
            message_id=record.message_id,
            model=record.model,
            context=context,
            epoch=record.id,
        )
        self._run = run

    def _conclude(self, ending: wire.Ending) -> None:
        error = self._run.save(lambda: self._preview(ending))
        final = ending if error is None else wire.Ending(error=error)
        self._run.conclude(lambda: Publisher._conclude(self, final))

    def _preview(self, ending: wire.Ending) -> ParsedStream:
        """Return the message that readers will have if the turn ends this way."""
        with self._lock:
            message = copy.copy(self._message)  # An ending changes no block.
            for name, payload in ending.payloads(message.usage):
                message.feed(Event(name, payload))
            return message.snapshot()


def start_thread(role: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon: at exit, the hub's own shutdown decides how long to wait."""
    thread = threading.Thread(target=target, name=f"essessey-{role}", daemon=True)
    thread.start()
    return thread
