"""One hub's state in one process."""

import contextvars
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from essessey_sync.core.threads import start_thread
from essessey_sync.errors import HubClosed, StoreUnavailable, TooManyTurns, TurnInProgress
from essessey_sync.hub import verdicts
from essessey_sync.hub.health import Health
from essessey_sync.hub.host import Host
from essessey_sync.hub.keeper import Keeper
from essessey_sync.hub.lease import Lease
from essessey_sync.hub.logs import Logs
from essessey_sync.hub.publisher import Job
from essessey_sync.hub.readers import Readers
from essessey_sync.hub.run import Run
from essessey_sync.hub.settings import Settings
from essessey_sync.message.parsed import ErrorInfo
from essessey_sync.message.publisher import mint_id
from essessey_sync.stores import EventStore
from essessey_sync.stores.turns import TurnRecord

logger = logging.getLogger(__name__)

CANCEL_WAIT_SECONDS = 5.0
_ENDING_SECONDS = 3.0  # At shutdown, for `on_finish` and the last write.
_POLL_SECONDS = 0.02
_NO_JOB = Job(lambda pub: None)


class Runtime:
    """Creates, claims and stops turns. Its parts start their threads when they are needed."""

    def __init__(
        self,
        store: EventStore,
        settings: Settings,
        host: Host,
        report_lost: Callable[["Runtime", TurnRecord], None],
        in_this_process: Callable[[], "Runtime"],
    ) -> None:
        self.store = store._turns
        self.settings = settings
        self.host = host
        self.in_this_process = in_this_process  # This runtime, or its successor after a fork.
        self.runs: dict[str, Run] = {}
        health = Health(settings.lease)
        self.logs = Logs(self.store, settings, health)
        self.readers = Readers(settings)
        self.keeper = Keeper(
            self.store, settings, health, self.runs, lambda: self.busy, self._reaped
        )
        self._report_lost = report_lost
        self._close_store = store.close
        self._reports: set[object] = set()  # One for each thread that is calling `on_lost`.
        self._lock = threading.Lock()  # Guards the two below.
        self._starting = 0
        self._closed = False

    @property
    def busy(self) -> bool:
        """Whether the process has work that an exit should wait for."""
        return bool(self._starting or self.runs or self._reports)

    def create(self, record: TurnRecord, job: Job | None, *, replace: bool) -> Run | None:
        """Reserve the stream's next turn, and claim it in the same step if there is a job."""
        settings = self.settings
        holder, hold = (mint_id(), settings.hold) if job else ("", settings.claim_timeout)
        patience = time.monotonic() + max(settings.lease, CANCEL_WAIT_SECONDS)
        with self._admission(limited=job is not None):
            while True:
                asked_at = time.monotonic()
                live = self.store.create(record, holder, hold, settings.ttl)
                if live is None:
                    return job and self._begin(record, holder, asked_at, job)
                if asked_at > patience or not (replace or live.overdue):
                    raise TurnInProgress("This stream already has a live turn.")
                if replace:
                    self.cancel(live.id)
                else:
                    time.sleep(settings.tick / 4)  # Its producer is gone, and will soon be reaped.

    def claim(self, turn_id: str, job: Job, *, limited: bool) -> Run | None:
        """Return None if the turn is already claimed or over."""
        with self._admission(limited=limited):
            return self._claim(turn_id, job)

    def launch(self, run: Run) -> None:
        if self.settings.eager:
            # As empty as a new thread's, or a producer that uses Flask's request would pass tests.
            contextvars.Context().run(run.produce_here)
        else:
            run.lease.log.on_first_read = run.launch
            self.host.when_ready(run.launch, run.give_up)

    def cancel(self, turn_id: str) -> None:
        """Stop a turn wherever it runs, and wait briefly for its end."""
        if (run := self.runs.get(turn_id) or self._claim_to_end(turn_id)) is not None:
            _stop_and_wait(run, None)
            return
        self.store.request_cancel(turn_id)
        wait_for(
            lambda: self.store.states([turn_id]).get(turn_id, "ended") == "ended",
            time.monotonic() + CANCEL_WAIT_SECONDS,
        )

    def fail_unclaimed(self, turn_id: str, error: ErrorInfo) -> None:
        with suppress(StoreUnavailable):
            if (run := self._claim_to_end(turn_id)) is not None:
                _stop_and_wait(run, error)

    def local_record(self, stream_key: str) -> TurnRecord | None:
        """Return the stream's turn if it runs here, without asking the store."""
        records = (run.lease.record for run in self.runs.copy().values())
        return next((record for record in records if record.stream_key == stream_key), None)

    def close(self, grace_until: float, ending_seconds: float = _ENDING_SECONDS) -> None:
        """Let producers finish until a time, end the rest, and flush."""
        with self._lock:
            self._closed = True
        wait_for(lambda: not self.busy, grace_until)
        deadline = time.monotonic() + ending_seconds
        wait_for(lambda: not self._starting, deadline)
        for run in self.runs.copy().values():
            run.stop(verdicts.SHUTDOWN, or_here=True)  # Some Pythons start no thread as they exit.
        wait_for(lambda: not (self.busy or self.keeper.writer.leases), deadline)
        for run in self.runs.copy().values():
            run.lease.release(otherwise=verdicts.SHUTDOWN)
        self.keeper.close(max(0.1, deadline - time.monotonic()))
        self._close_store()

    @contextmanager
    def _admission(self, *, limited: bool, when_closed: bool = False) -> Iterator[None]:
        """Hold a place among this process's turns while one is being claimed."""
        with self._lock:
            if self._closed and not when_closed:
                raise HubClosed("The hub is closed, and starts no more turns.")
            # An ended turn that the store has yet to take still holds its memory.
            turns = max(len(self.runs), len(self.keeper.writer.leases)) + self._starting
            if limited and turns >= self.settings.max_turns:
                raise TooManyTurns(f"This process already runs {self.settings.max_turns} turns.")
            self._starting += 1
        try:
            self.keeper.ensure_running()  # Before the store has a turn that nobody would keep.
            yield
        finally:
            with self._lock:
                self._starting -= 1

    def _claim_to_end(self, turn_id: str) -> Run | None:
        with self._admission(limited=False, when_closed=True):
            return self._claim(turn_id, _NO_JOB)

    def _claim(self, turn_id: str, job: Job) -> Run | None:
        holder, asked_at = mint_id(), time.monotonic()
        record = self.store.claim(turn_id, holder, self.settings.hold)
        return record and self._begin(record, holder, asked_at, job)

    def _begin(self, record: TurnRecord, holder: str, claimed_at: float, job: Job) -> Run:
        log, writer = self.logs.adopt(record.id), self.keeper.writer
        lease = Lease(record, holder, log, self.settings.hold, claimed_at, writer.mark, self._ended)
        run = self.runs[record.id] = Run(lease, job, self.settings, self.host.context)
        writer.add(lease)
        try:
            run.pub.start()  # Now, so that a reader's first bytes hold an id to resume from.
        except Exception as failure:
            run.pub.fail(failure)
        return run

    def _ended(self, lease: Lease) -> None:
        if lease.verdict is not None:
            self.logs.forget(lease.log)
        if not lease.finished:  # It will have no ending of its own, so let the lease lapse.
            self.keeper.writer.drop(lease)
        self.runs.pop(lease.record.id, None)

    def _reaped(self, records: list[TurnRecord]) -> None:
        logger.warning("Ended %d turns whose producer was lost or never came.", len(records))
        if self.settings.on_lost is None:
            return

        def report() -> None:
            try:
                for record in records:
                    self._report_lost(self, record)
            finally:
                self._reports.discard(report)

        self._reports.add(report)
        try:
            start_thread("lost", report)
        except RuntimeError:
            self._reports.discard(report)
            logger.exception("There is no thread to be had for on_lost.")


def _stop_and_wait(run: Run, error: ErrorInfo | None) -> None:
    run.stop(error, or_here=True)
    run.lease.released.wait(CANCEL_WAIT_SECONDS)


def wait_for(condition: Callable[[], object], deadline: float) -> None:
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
