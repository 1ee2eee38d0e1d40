"""One hub's state in one process."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from essessey_sync.errors import HubClosed, TooManyTurns, TurnInProgress
from essessey_sync.hub import verdicts
from essessey_sync.hub.health import Health
from essessey_sync.hub.host import Host
from essessey_sync.hub.keeper import Keeper
from essessey_sync.hub.lease import Lease
from essessey_sync.hub.logs import Logs
from essessey_sync.hub.readers import Readers
from essessey_sync.hub.run import Job, Run
from essessey_sync.hub.settings import Settings
from essessey_sync.stores import EventStore
from essessey_sync.stores.turns import TurnRecord
from essessey_sync.turn.parsed import ErrorInfo
from essessey_sync.turn.publisher import mint_id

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
        on_reaped: Callable[["Runtime", list[TurnRecord]], None],
    ) -> None:
        self.store = store._turns
        self.settings = settings
        self.host = host
        self.runs: dict[str, Run] = {}
        health = Health()
        self.logs = Logs(self.store, settings, health)
        self.readers = Readers(settings)
        self.keeper = Keeper(
            self.store, settings, health, self.runs, lambda records: on_reaped(self, records)
        )
        self._close_store = store.close
        self._lock = threading.Lock()  # Guards the two below.
        self._starting = 0
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._starting or self.runs)

    @contextmanager
    def admission(self, *, limited: bool = True) -> Iterator[None]:
        """Hold a place among this process's turns while one is being claimed."""
        with self._lock:
            if self._closed:
                raise HubClosed("The hub is closed, and starts no more turns.")
            if limited and len(self.runs) + self._starting >= self.settings.max_turns:
                raise TooManyTurns(f"This process already runs {self.settings.max_turns} turns.")
            self._starting += 1
        try:
            yield
        finally:
            with self._lock:
                self._starting -= 1

    def create(self, record: TurnRecord, job: Job | None, *, replace: bool) -> Run | None:
        """Reserve the stream's next turn, and claim it in the same step if there is a job."""
        settings = self.settings
        holder, hold = (mint_id(), settings.hold) if job else ("", settings.claim_timeout)
        patience = time.monotonic() + max(settings.lease, CANCEL_WAIT_SECONDS)
        while True:
            asked_at = time.monotonic()
            live = self.store.create(record, holder, hold, settings.ttl)
            self.keeper.ensure_running()
            if live is None:
                return job and self._begin(record, holder, asked_at, job)
            if asked_at > patience or not (replace or live.overdue):
                raise TurnInProgress("This stream already has a live turn.")
            if replace:
                self.cancel(live.id)
            else:
                time.sleep(settings.tick / 4)  # Its producer is gone, and it is about to be reaped.

    def claim(self, turn_id: str, job: Job) -> Run | None:
        holder, asked_at = mint_id(), time.monotonic()
        record = self.store.claim(turn_id, holder, self.settings.hold)
        return record and self._begin(record, holder, asked_at, job)

    def launch(self, run: Run) -> None:
        if self.settings.eager:
            run.produce_here()
        else:
            run.lease.log.on_first_read = run.launch
            self.host.when_ready(run.launch, run.give_up)

    def cancel(self, turn_id: str, error: ErrorInfo | None = None) -> None:
        """Stop a turn wherever it runs, and wait briefly for its end."""
        run = self.runs.get(turn_id) or self.claim(turn_id, _NO_JOB)
        if run is not None:
            run.stop(error)
            run.over.wait(CANCEL_WAIT_SECONDS)
            return
        self.store.request_cancel(turn_id)
        deadline = time.monotonic() + CANCEL_WAIT_SECONDS
        while time.monotonic() < deadline:
            if self.store.have_ended([turn_id]).get(turn_id, True):
                return
            time.sleep(_POLL_SECONDS)

    def fail_unclaimed(self, turn_id: str, error: ErrorInfo) -> None:
        if (run := self.claim(turn_id, _NO_JOB)) is not None:
            run.pub.cancel(error)

    def close(self, grace_until: float, ending_seconds: float = _ENDING_SECONDS) -> None:
        """Let producers finish until a time, end the rest, and flush."""
        with self._lock:
            self._closed = True
        wait_for(lambda: not self.busy, grace_until)
        deadline = time.monotonic() + ending_seconds
        wait_for(lambda: not self._starting, deadline)
        for run in self.runs.copy().values():
            if not run.stop(verdicts.SHUTDOWN):  # Some Pythons start no thread as they exit.
                run.pub.cancel(verdicts.SHUTDOWN)
        wait_for(lambda: not (self.runs or self.keeper.writer.leases), deadline)
        for run in self.runs.copy().values():
            run.abandon(verdicts.SHUTDOWN)
        self.keeper.close(max(0.1, deadline - time.monotonic()))
        self._close_store()

    def _begin(self, record: TurnRecord, holder: str, claimed_at: float, job: Job) -> Run:
        log, writer = self.logs.adopt(record.id), self.keeper.writer
        lease = Lease(record, holder, log, self.settings.hold, claimed_at, writer.mark, self._ended)
        run = self.runs[record.id] = Run(lease, job, self.settings, self.host.context)
        writer.add(lease)
        self.keeper.ensure_running()
        try:
            run.pub.start()  # Now, so that a reader's first bytes hold an id to resume from.
        except Exception as failure:
            run.pub.fail(failure)
        return run

    def _ended(self, lease: Lease) -> None:
        if lease.verdict is not None:
            self.logs.forget(lease.log)
        self.runs.pop(lease.record.id, None)


def wait_for(condition: Callable[[], object], deadline: float) -> None:
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
