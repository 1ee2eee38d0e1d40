"""The threads of a turn that this process has claimed."""

import logging
import threading
import time
from contextlib import suppress

from essessey_sync.core.threads import start_thread
from essessey_sync.errors import TurnCancelled
from essessey_sync.hub import verdicts
from essessey_sync.hub.lease import Lease
from essessey_sync.hub.publisher import HubPublisher, Job
from essessey_sync.hub.settings import Settings
from essessey_sync.message.parsed import ErrorInfo
from essessey_sync.message.publisher import Context
from essessey_sync.message.spawn import call_producer

logger = logging.getLogger(__name__)


class Run:
    """Has at most two threads: one runs the producer, and one ends the turn if it is stopped."""

    def __init__(self, lease: Lease, job: Job, settings: Settings, context: Context) -> None:
        self.lease = lease
        self.deadline = time.monotonic() + (job.max_duration or settings.max_duration)
        self.pub = HubPublisher(lease, job, settings.max_turn_bytes, context)
        self.pub.eager = settings.eager
        self._produce = job.produce
        # Each is taken for good by the first caller.
        self._launching = threading.Lock()
        self._stopping = threading.Lock()

    def launch(self) -> None:
        """Start the producer's thread, unless it has started or the turn was stopped."""
        if self._take_launch():
            try:
                start_thread("producer", self._produce_quietly)
            except RuntimeError:
                logger.exception("There is no thread to be had for turn %s.", self.lease.record.id)
                self.pub.cancel(verdicts.NO_ROOM)

    def give_up(self) -> None:
        """Fail the turn if its producer has not been launched."""
        if self._take_launch():
            self.stop(verdicts.ROLLED_BACK)

    def produce_here(self) -> None:
        """Run the producer on this thread, and raise what it or `on_finish` raised."""
        try:
            with self.pub, self.pub.context():
                call_producer(self._produce, self.pub)
        except TurnCancelled:
            pass
        finally:
            self.lease.released.wait()  # Another thread may be ending it. The keeper bounds this.
        self.pub.raise_if_not_saved()

    def stop(self, error: ErrorInfo | None = None, *, or_here: bool = False) -> None:
        """End the turn on a new thread, since that runs user code.

        If there is no thread to be had, `or_here` uses this one. Otherwise, call again later.
        """
        if self._stopping.acquire(blocking=False):
            self._take_launch()
            try:
                start_thread("stop", lambda: self.pub.cancel(error))
            except RuntimeError:
                self._stopping.release()
                if or_here:
                    self.pub.cancel(error)

    def _take_launch(self) -> bool:
        self.lease.log.on_first_read = None
        return self._launching.acquire(blocking=False)

    def _produce_quietly(self) -> None:
        with suppress(Exception, SystemExit):  # It has been logged, and the turn has its error.
            self.produce_here()
