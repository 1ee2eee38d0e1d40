"""One hub's state in one process."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from essessey_sync.core.event import Event
from essessey_sync.core.process import will_fork_unannounced
from essessey_sync.core.threads import wait_for
from essessey_sync.errors import (
    HubClosed,
    StoreUnavailable,
    TooManyOwnerTurns,
    TooManyTurns,
    TurnInProgress,
    TurnSuperseded,
)
from essessey_sync.hub import failures
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.debts import Debts, Handler
from essessey_sync.hub.follower import Follower
from essessey_sync.hub.health import Health
from essessey_sync.hub.host import Host
from essessey_sync.hub.job import Job
from essessey_sync.hub.keeper import Chores, Keeper
from essessey_sync.hub.merging import Watches
from essessey_sync.hub.readers import Readers
from essessey_sync.hub.replica import Replica
from essessey_sync.hub.replicator import Replicator
from essessey_sync.hub.reservations import Reservations
from essessey_sync.hub.run import Run, Services
from essessey_sync.hub.settings import Settings
from essessey_sync.hub.timers import timer_service
from essessey_sync.hub.views import Views
from essessey_sync.message.parsed import ErrorInfo
from essessey_sync.message.publisher import Publisher, mint_id
from essessey_sync.stores.turns import Chunk, Duty, TurnRecord, TurnStore, pack_events

logger = logging.getLogger(__name__)

_CANCEL_WAIT_SECONDS = 5.0
_NO_JOB = Job(lambda pub: None)

# At an exit:
_LAST_WRITES_SECONDS = 3.0
_LEAST_SECONDS_A_SAVE = 0.05  # Saves may queue for a few connections, so their times are added up.
_OUTAGE_SECONDS = 1.0

_From = Literal["now", "the commit"] | None


class NewTurn(NamedTuple):
    record: TurnRecord
    opening: Sequence[Event] = ()  # Of a turn that continues a message.
    replaces: bool = False  # Cancel the live turn that is in its way.
    is_limited: bool = True  # By `max_turns_per_owner`.


class Runtime:
    """Creates, claims and stops turns. Its parts start their threads when they are needed."""

    def __init__(
        self,
        store: TurnStore,
        settings: Settings,
        host: Host,
        handlers: Mapping[Duty, Handler],
        produce: Callable[[TurnRecord, Publisher], object],
        in_this_process: Callable[[], "Runtime"],
    ) -> None:
        self.store = store
        self.settings = settings
        self.host = host
        self.in_this_process = in_this_process  # This runtime, or its successor after a fork.
        self.runs: dict[str, Run] = {}  # Those that have not ended.
        health = Health(settings.lease)
        self.follower = Follower(store, settings, health)
        self.readers = Readers(settings)
        self.watches = Watches(store, self.follower, self.readers)
        self.views = Views(self.readers, settings)
        self.reservations = Reservations(store, settings, self._end_unclaimed)
        self._debts = Debts(store, settings, handlers, lambda: self._keeper.service.wake())
        self._replicator = Replicator(store, settings, health, self._has_runs)
        self._timers = timer_service(self.runs, self._has_runs)
        chores = Chores(
            lambda: self._has_turns() or self.follower.holds_logs or self.views.may_wait_for_parts,
            [
                self.reservations.tend,
                self._act_on_notices,
                self.watches.look_for_new_turns,
                self.views.look_for_next_parts,
            ],
            [self.follower.let_go_of_old_looks, self.watches.close_finished],
        )
        self._keeper: Keeper = Keeper(store, settings, health, self._debts, self._has_turns, chores)
        self._services = Services(
            settings, host, self._replicator, self._debts, produce, self._on_change
        )
        self._erased: set[str] = set()  # The notices that the keeper has acted on.
        self._lock = threading.Lock()  # Guards the four below.
        self._starting = 0
        self._closed = False
        self._overstaying: set[Run] = set()  # Ended, with a thread that is still in user code.
        self._seconds_a_save = 0.0  # A moving average.

    @property
    def is_busy(self) -> bool:
        """Whether the process has turns or callbacks that an exit should wait for."""
        return self._has_runs() or bool(self._unsaved())

    @property
    def owes_the_store(self) -> bool:
        return bool(self._replicator.replicas or self.reservations or self._debts.has_outcomes)

    def stats(self) -> dict[str, int]:
        readers = self.readers.all()
        return {
            "live_turns": len(self.runs) + len(self._overstaying),
            "readers": len(readers),
            "taken_over": sum(cursor.taken_over for cursor in readers),
            "store_backlog": sum(
                replica.backlog + replica.has_ending_to_write
                for replica in self._replicator.replicas
            ),
        }

    def ensure_keeper(self) -> None:
        """Have this process reap dead turns and pay their debts from now on."""
        if not will_fork_unannounced():  # Each worker starts its own.
            self._keeper.service.ensure_running()

    def open_watch(
        self, owner_key: str, stream_key: str | None, after: str | None, hidden: frozenset[str]
    ) -> Cursor:
        cursor = self.watches.open(owner_key, stream_key, after, hidden)
        self.ensure_keeper()
        self._keeper.service.wake()
        return cursor

    def local_record(self, stream_key: str) -> TurnRecord | None:
        """Return the stream's turn if it runs here, without asking the store."""
        replicas = (run.replica for run in self.runs.copy().values())
        records = (replica.record for replica in replicas if not replica.is_refused)
        return next((record for record in records if record.stream_key == stream_key), None)

    # Starting

    def reserve(self, new: NewTurn, claim_timeout: float, *, in_steps: bool) -> None:
        """Create a turn for someone to claim. `in_steps` leaves it to `Reservations` at first."""
        lease = min(claim_timeout, self.settings.lease_term) if in_steps else claim_timeout
        with self._admission(limited=False, runs_here=False):
            self._create(new, "", lease)
            if lease < claim_timeout:
                self.reservations.add(new.record.id, claim_timeout)

    def create_claimed(self, new: NewTurn, job: Job, *, limited: bool = True) -> Run:
        with self._admission(limited=limited):
            return self._create_claimed(new, job)

    def create_cancelled(self, new: NewTurn) -> None:
        with self._admission(limited=False, when_closed=True):
            run = self._create_claimed(new._replace(is_limited=False), _NO_JOB)
        run.stop()
        _wait_for_end(run)

    def claim_or_fail(self, turn_id: str, job: Job) -> Run | None:
        """Claim a turn for a view. If that is refused, the stream is freed for the retry."""
        holder = mint_id()
        try:
            with self._admission(limited=True):
                return self._claim(turn_id, holder, job)
        except (TooManyTurns, HubClosed) as refusal:
            is_closed = isinstance(refusal, HubClosed)
            self.fail_unclaimed(turn_id, failures.SHUTDOWN if is_closed else failures.NO_ROOM)
            raise
        except StoreUnavailable as outage:
            outage.while_starting = True
            self.reservations.abandon(turn_id, failures.START_REFUSED, holder)
            raise

    def claim(self, turn_id: str, job: Job) -> Run | None:
        """Claim a turn for a task. Returns None if it is already claimed or over."""
        with self._admission(limited=False):
            return self._claim(turn_id, mint_id(), job)

    def _create_claimed(self, new: NewTurn, job: Job) -> Run:
        recoverable, holder = self._may_recover(new.record, job), mint_id()
        record = new.record._replace(recoverable=recoverable == "now")
        asked_at = self._create(new._replace(record=record), holder, self.settings.lease_term)
        return self._begin(record, new.opening, holder, asked_at, job, recoverable)

    def _create(self, new: NewTurn, holder: str, lease: float) -> float:
        """Returns a time at which the lease had not begun yet."""
        record, settings = new.record, self.settings
        opening = Chunk(len(new.opening), pack_events(new.opening)) if new.opening else None
        limit = settings.max_turns_per_owner if new.is_limited else None
        patience = time.monotonic() + max(settings.lease, _CANCEL_WAIT_SECONDS)
        lost_id = None
        try:
            while True:
                asked_at = time.monotonic()
                obstacle = self.store.create(
                    record, holder, lease, settings.ttl, opening=opening, owner_limit=limit
                )
                if obstacle is None:
                    return asked_at
                if obstacle == "over_limit":
                    raise TooManyOwnerTurns(f"This owner already has {limit} live turns.")
                if isinstance(obstacle, str):
                    raise TurnSuperseded("The turn is no longer the newest of its stream.")
                # A question that has waited for a lost turn to end also wins over its recovery.
                replaces = new.replaces or obstacle.previous == lost_id
                if asked_at > patience or not (replaces or obstacle.overdue):
                    raise TurnInProgress("This stream already has a live turn.")
                if replaces:
                    self.cancel(obstacle.id)
                else:  # Its producer is gone, and it will soon be reaped.
                    lost_id = obstacle.id
                    time.sleep(settings.sweep_interval / 4)
        except StoreUnavailable as outage:  # Only the reply may have been lost.
            outage.while_starting = True
            self.reservations.abandon(record.id, failures.START_REFUSED, holder or mint_id())
            raise

    def _claim(self, turn_id: str, holder: str, job: Job) -> Run | None:
        found = self.store.lookup(turn_id) if job.produce is None else None
        recoverable = found and self._may_recover(found, job)
        asked_at, term = time.monotonic(), self.settings.lease_term
        record = self.store.claim(turn_id, holder, term, recoverable=recoverable == "now")
        self.reservations.discard(turn_id)
        if record is None:
            return None
        opening = self.follower.load(turn_id).events if record.previous else ()
        return self._begin(record, opening, holder, asked_at, job, recoverable)

    def _may_recover(self, record: TurnRecord, job: Job) -> _From:
        """A turn whose transaction never commits must not be recovered."""
        if job.produce is not None or record.recoveries >= self.settings.max_recoveries:
            return None
        return "the commit" if self.host.is_in_transaction() else "now"

    def _begin(
        self,
        record: TurnRecord,
        opening: Sequence[Event],
        holder: str,
        claimed_at: float,
        job: Job,
        recoverable: _From,
    ) -> Run:
        record = record._replace(recoverable=recoverable is not None)
        log = self.follower.adopt(record.id, opening)
        replica = Replica(
            record, holder, log, claimed_at, awaits_commit=recoverable == "the commit"
        )
        run = self.runs[record.id] = Run(replica, job, self._services)
        run.begin()
        return run

    @contextmanager
    def _admission(
        self, *, limited: bool, runs_here: bool = True, when_closed: bool = False
    ) -> Iterator[None]:
        """Hold a place among this process's turns while one is being created or claimed."""
        with self._lock:
            if self._closed and not when_closed:
                raise HubClosed("The hub is closed, and starts no more turns.")
            if limited:
                self._require_room()
            was_idle = not self._has_turns()
            self._starting += 1
        try:
            # First, so that the store never has a turn for which there are no threads.
            self.ensure_keeper()
            if runs_here:
                self._replicator.service.ensure_running()
                self._timers.ensure_running()
            yield
        finally:
            with self._lock:
                self._starting -= 1
            if was_idle:  # It may be in a wait that is too long for a process with turns.
                self._keeper.service.wake()

    def _require_room(self) -> None:
        # An ended turn that the store has yet to take still holds its memory.
        held = max(len(self.runs), len(self._replicator.replicas)) + self._starting
        limit, overstaying = self.settings.max_turns, len(self._overstaying)
        if held + overstaying >= limit:
            if overstaying:
                logger.warning(
                    "%d ended turns count against max_turns, because a producer, a tool, a "
                    "callback or a sink has not returned.",
                    overstaying,
                )
            raise TooManyTurns(f"This process already runs {limit} turns.")

    # Stopping

    def cancel(self, turn_id: str) -> None:
        """Stop a turn wherever it runs, and wait briefly for its end."""
        if (run := self.runs.get(turn_id)) is not None:
            run.stop()
            if run.replica.record.recoverable:  # So that it stays stopped if this process dies.
                with suppress(StoreUnavailable):
                    self.store.request_cancel(turn_id)
        if run := run or self._end_unclaimed(turn_id, None, mint_id()):
            _wait_for_end(run)
            return
        self.store.request_cancel(turn_id)
        wait_for(
            lambda: self.store.states([turn_id]).get(turn_id) not in ("live", "overdue"),
            time.monotonic() + _CANCEL_WAIT_SECONDS,
        )

    def fail_unclaimed(self, turn_id: str, error: ErrorInfo) -> bool:
        """End a turn unless it is claimed: now, which returns True, or once the store answers."""
        holder = mint_id()
        try:
            run = self._end_unclaimed(turn_id, error, holder)
        except StoreUnavailable:
            self.reservations.abandon(turn_id, error, holder)
            return False
        if run is not None:
            _wait_for_end(run)
        return run is not None

    def forget_erased(self, turn_ids: Collection[str]) -> None:
        """Stop turns that the store has erased, end their readers and let go of their text."""
        logs = self.follower.erase(turn_ids)
        logs += self.watches.close(lambda merger: any(map(merger.has, turn_ids)))
        self.readers.release_erased(set(logs))
        for replica in self._replicator.replicas:
            if replica.record.id in turn_ids:
                self._replicator.refuse(replica, "erased")

    def _end_unclaimed(self, turn_id: str, error: ErrorInfo | None, holder: str) -> Run | None:
        with self._admission(limited=False, when_closed=True):
            run = self._claim(turn_id, holder, _NO_JOB)
        if run is not None:
            run.stop(error)
        return run

    # What the parts report

    def _has_runs(self) -> bool:
        return bool(self._starting or self.runs)

    def _has_turns(self) -> bool:
        return self._has_runs() or self.owes_the_store or bool(self.watches)

    def _act_on_notices(self) -> None:
        notices = self.store.notices()
        for turn_id in notices.cancelled:
            if (run := self.runs.get(turn_id)) is not None:
                run.stop()
        if any(turn_id in self.runs for turn_id in notices.suspect):
            self._replicator.renew_now()  # The store's clock has jumped, or it lost our renewals.
        if erased := set(notices.erased) - self._erased:
            self.forget_erased(erased)
        self._erased = set(notices.erased)

    def _on_change(self, run: Run) -> None:
        if not run.has_ended:
            return
        with self._lock:
            if run.is_in_user_code:
                self._overstaying.add(run)
            else:
                self._overstaying.discard(run)
            if self.runs.pop(run.replica.record.id, None) and run.callbacks:
                self._seconds_a_save += (run.seconds_in_callbacks - self._seconds_a_save) / 4
        if run.is_cut_short:
            self.follower.forget(run.replica.log)

    # Closing

    def prepare_to_close(self) -> None:
        """Leave to other processes what they can do as well. Safe to repeat."""
        self._debts.stop_taking()
        self.readers.release_followers()

    def start_no_more_tools(self) -> None:
        for run in self.runs.copy().values():
            run.start_no_more_tools()

    def seconds_to_close(self) -> float:
        """Estimate how long it takes to end the turns that run here, and to save them."""
        saves = sum(run.callbacks > 0 for run in self.runs.copy().values())
        return _LAST_WRITES_SECONDS + saves * max(self._seconds_a_save, _LEAST_SECONDS_A_SAVE)

    def close(self, grace_until: float, seconds: float) -> None:
        """Let producers finish until a time, and then take at most `seconds` to end the rest."""
        with self._lock:
            self._closed = True
        self._debts.stop_taking()
        wait_for(lambda: not self.is_busy, grace_until)
        deadline = time.monotonic() + seconds
        wait_for(lambda: not self._starting, deadline)
        self._end_runs(deadline, last_steps=min(1.0, seconds / 2))
        if unsaved := self._unsaved():
            logger.error(
                "The process is exiting before a callback has returned for %d turns: %s. "
                "Another process will call on_end again, but not on_finish.",
                len(unsaved),
                " ".join(sorted(unsaved)),
            )
        for run in self.runs.copy().values():
            run.abandon()
        deadline = min(deadline, time.monotonic() + _LAST_WRITES_SECONDS)
        self.reservations.hand_over()
        wait_for(lambda: not self.owes_the_store, deadline)
        self._give_up_on_the_store()
        self.watches.close(lambda merger: True)
        self.views.stop_waiting()
        for join in (self._replicator.service.join, self._timers.join, self._keeper.close):
            join(max(0.1, deadline - time.monotonic()))
        self.store.close()

    def _end_runs(self, deadline: float, last_steps: float) -> None:
        runs = list(self.runs.copy().values())
        self._replicator.limit_outage(min(_OUTAGE_SECONDS, last_steps))

        def is_over() -> bool:
            for run in runs:
                run.shut_down(at_once=False)
            for run in runs:
                run.lend_thread()  # Some Pythons start no thread as they exit.
            return not self.is_busy

        wait_for(is_over, deadline - last_steps)
        for run in runs:
            run.shut_down(at_once=True)
            run.hurry(0)  # The store must get the endings, and what they are still owed.
        wait_for(lambda: not self.is_busy, deadline)

    def _unsaved(self) -> set[str]:
        with self._lock:
            runs = [*self.runs.values(), *self._overstaying]
        return {*self._debts.running, *(run.replica.record.id for run in runs if run.owes_a_save)}

    def _give_up_on_the_store(self) -> None:
        for replica in self._replicator.replicas:
            self._replicator.drop(replica)
        self.reservations.clear()
        self._debts.clear()


def _wait_for_end(run: Run) -> None:
    run.lend_thread()
    run.wait(_CANCEL_WAIT_SECONDS)
