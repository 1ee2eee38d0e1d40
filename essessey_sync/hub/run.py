"""A turn that this process has claimed: the lock around its life cycle, and its threads."""

import contextvars
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from essessey_sync.core.event import Event
from essessey_sync.core.threads import carried_variables, start_thread
from essessey_sync.errors import PublicError, TurnCancelled
from essessey_sync.hub import failures
from essessey_sync.hub.debts import Debts
from essessey_sync.hub.host import Host
from essessey_sync.hub.job import Job, OnFinish
from essessey_sync.hub.lifecycle import TRANSITIONS, Action, Input, State
from essessey_sync.hub.outlet import Outlet, SinkFeed
from essessey_sync.hub.replica import Replica
from essessey_sync.hub.replicator import Replicator
from essessey_sync.hub.sealing import name_of, seal_for
from essessey_sync.hub.settings import Settings
from essessey_sync.hub.tool_gate import ToolGate
from essessey_sync.hub.tracing import TurnSpan
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.message.parsed import ErrorInfo
from essessey_sync.message.publisher import Publisher
from essessey_sync.message.spawn import call_producer
from essessey_sync.message.wire import Ending, public_error
from essessey_sync.stores.turns import TurnRecord

logger = logging.getLogger(__name__)

# After a stop, these three and the writes between them add up to less than five seconds.
_STATE_SECONDS = {State.STOPPING: 0.5, State.TELLING: 1.0}
_CALLBACK_SECONDS_AFTER_A_STOP = 2.5


class Services(NamedTuple):
    """What the runs of one hub share."""

    settings: Settings
    host: Host
    replicator: Replicator
    debts: Debts
    produce: Callable[[TurnRecord, Publisher], object]  # The hub's own producer.
    on_change: Callable[["Run"], None]  # It has ended, or one of its threads has left user code.


class Run:
    """Any thread may call the public methods. Only the last four can block.

    One thread at a time, the *ender*, does the steps of the ending that can block. That is the
    producer's thread if the producer ended the turn, and a new one after a stop or a deadline.
    """

    def __init__(self, replica: Replica, job: Job, services: Services) -> None:
        """Takes the calling thread's context, for the producer and `on_finish`."""
        record, settings, host = replica.record, services.settings, services.host
        self.replica = replica
        self._job = job
        self._services = services
        self._variables = carried_variables()
        self._producing_context, self._saving_context = host.context(), host.context()
        self._outlet = Outlet(replica.log, settings.max_turn_bytes)
        self._sinks = SinkFeed(replica.log, job.sinks) if job.sinks else None
        self._gate = ToolGate(
            replica,
            services.replicator,
            weakref.WeakMethod(self._user_code),
            has_successor=record.recoverable or job.is_retried,
        )
        self._pub = Publisher(
            self._outlet,
            stream_id=record.stream_id,
            message_id=record.message_id,
            model=record.model,
            context=host.context,
            epoch=record.id,
            lock=self._sinks,
            opening=replica.log.events.copy(),
            on_ending=self._on_ending,
            tool_guard=self._gate,
        )
        self._pub.eager = settings.eager
        self._pub.may_block = bool(job.sinks)
        self._span = TurnSpan(record, self._pub, self._variables)
        self._changed = threading.Condition(threading.RLock())  # Guards everything below.
        self._state = State.CLAIMED
        self._deadline = time.monotonic() + (job.max_duration or settings.max_duration)
        self._callback_seconds = max(settings.lease_term, _CALLBACK_SECONDS_AFTER_A_STOP)
        self._producer: threading.Thread | None = None
        self._ender: threading.Thread | None = None
        self._step: Action | None = None  # What the ender does next.
        self._ending = Ending()
        self._failure: Event | None = None  # What readers get in place of the ending.
        self._has_on_end_returned = False
        self._callback_errors: list[BaseException] | None = None  # Only for `produce_here`.
        self._in_user_code: list[str] = []
        self.seconds_in_callbacks = 0.0

    @property
    def has_ended(self) -> bool:
        return self._state is State.ENDED

    @property
    def is_in_user_code(self) -> bool:
        """A stopped producer, a blocked sink or a slow callback can outlast the turn."""
        return bool(self._in_user_code)

    @property
    def owes_a_save(self) -> bool:
        is_early = self._state.value <= State.REPORTING.value
        return "callback" in self._in_user_code or (is_early and self.callbacks > 0)

    @property
    def is_cut_short(self) -> bool:
        """Whether readers get an error of the hub's in place of the turn's own ending."""
        return self._failure is not None

    @property
    def callbacks(self) -> int:
        return (self._job.on_finish is not None) + (self._services.settings.on_end is not None)

    def begin(self) -> None:
        """Send `message_start` now, so that a reader's first bytes hold an id to resume from."""
        self._services.replicator.add(self.replica, self)
        try:
            self._pub.start()
        except Exception as failure:  # It was stopped already, or its size limit is tiny.
            self.stop(public_error(failure))

    def launch(self) -> None:
        """Start the producer's thread, unless it has started or the turn was stopped."""
        self._take(Input.LAUNCH)

    def stop(self, error: ErrorInfo | None = None, *, hurry: bool = True) -> None:
        """End the turn as cancelled, or with `error`."""
        self._take(Input.STOP, Ending(error=error) if error else Ending("cancelled"))
        if hurry:
            self.hurry(_CALLBACK_SECONDS_AFTER_A_STOP)

    def start_no_more_tools(self) -> None:
        """The worker is stopping. If another process can take over, leave later tools to that."""
        if self.replica.record.recoverable:
            self._gate.close()
            if self._gate.is_waited_at:
                self.shut_down(at_once=False)

    def shut_down(self, *, at_once: bool) -> None:
        """Stop the turn. A recoverable one whose tools are running stops only if `at_once`."""
        if not self.replica.record.recoverable:
            self.stop(failures.SHUTDOWN, hurry=False)
            return
        self._gate.close()
        if at_once or not self._gate.is_in_use:
            self.stop(failures.HANDING_OVER, hurry=False)

    def hurry(self, seconds: float) -> None:
        """Let the turn wait at most this much longer for its callbacks."""
        with self._changed:
            self._callback_seconds = min(self._callback_seconds, seconds)
            if self._state in (State.SAVING, State.REPORTING):
                self._deadline = min(self._deadline, self._deadline_from_now())

    def abandon(self) -> None:
        """Let the readers go, whatever is left to do."""
        self._take(Input.EXIT, failure=self._unstored(failures.SHUTDOWN))

    def on_stored(self) -> None:
        self._take(Input.STORED)

    def on_released(self) -> None:
        self._take(Input.RELEASED)

    def on_reaped(self, terminal: Event) -> None:
        self._take(Input.REAPED, failure=terminal)

    def on_timer(self, now: float) -> None:
        if now < self._deadline and not (self._step or self.replica.outage):
            return
        with self._changed:
            if self._step is not None:  # A step gets its time from when it starts.
                self._ensure_ender()
            elif now >= self._deadline:
                self._pass_deadline()
            elif (outage := self.replica.outage) is not None:
                self._take(Input.OUTAGE, Ending(error=outage), self._unstored(outage))

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the end."""
        with self._changed:
            self._changed.wait_for(lambda: self.has_ended, timeout)

    def lend_thread(self) -> None:
        """End the turn on this thread, if no other was to be had for that."""
        with self._changed:
            if self._step is None or self._ender is not None:
                return
            self._ender = threading.current_thread()
        self._do_steps()

    def start(self, undo: Callable[[], object] | None = None) -> None:
        """Start the producer: in a transaction, at the commit or when the turn is first read.

        A rollback fails the turn instead, and then calls `undo`.
        """
        if self._services.settings.eager:
            with suppress(PublicError):  # It is meant for the client, so the test reads it there.
                self.produce_here()
        elif not self._services.host.after_commit(self.launch, partial(self._roll_back, undo)):
            self.launch()
        with self._changed:
            if self._state is State.CLAIMED:
                self.replica.log.call_at_first_read(self.launch)

    def produce_here(self) -> bool:
        """Run the producer on this thread, and raise what it or a callback raised.

        Returns False if the turn was stopped before the producer could start.
        """
        with self._changed:
            if self._state is not State.CLAIMED:
                return False
            self._producer, self._callback_errors = threading.current_thread(), []
            self._take(Input.LAUNCH)
        try:
            self._variables.copy().run(self._produce)
        finally:
            self.wait()  # Another thread may be ending the turn.
            # A traceback refers to this run, so a kept error would keep the turn in memory.
            errors, self._callback_errors = self._callback_errors, None
        if errors:
            raise errors.pop(0)
        return True

    # The life cycle

    def _take(
        self, input: Input, ending: Ending | None = None, failure: Event | None = None
    ) -> bool:
        """Change the state as the table says, and return whether the input counted."""
        with self._changed:
            transition = TRANSITIONS[self._state].get(input)
            if transition is None:
                return False
            self._state, actions = transition
            self.replica.log.call_at_first_read(None)
            if self._state is not State.RUNNING:
                self._deadline = self._deadline_from_now()
                self._gate.close()
                if self._sinks is not None:
                    self._sinks.close()
            for action in actions:
                self._act(action, ending, failure)
            self._ensure_ender()
            self._changed.notify_all()
            return True

    def _act(self, action: Action, ending: Ending | None, failure: Event | None) -> None:
        match action:
            case Action.START_PRODUCER:
                self._in_user_code.append("producer")
                self._producer = self._producer or self._start_producer_thread()
            case Action.NOTE_ENDING:
                assert ending is not None
                self._ending = ending
            case Action.NOTE_FAILURE:
                self._failure = failure
            case Action.NEW_THREAD:
                self._ender = None
            case Action.WRITE_RELEASE:
                self._services.replicator.release(self.replica, paid=self._has_on_end_returned)
            case Action.END_READERS:
                self._services.on_change(self)  # First, so that a reader can start the next turn.
                self.replica.log.extend(
                    self._last_events(), final=True, cut_short=self.is_cut_short
                )
            case _:
                self._step = action

    def _deadline_from_now(self) -> float:
        seconds = _STATE_SECONDS.get(self._state, math.inf)
        if self._state in (State.SAVING, State.REPORTING):
            seconds = self._callback_seconds / (self.callbacks or 1)
        return time.monotonic() + seconds

    def _pass_deadline(self) -> None:
        if self._state in (State.CLAIMED, State.RUNNING):
            self.hurry(_CALLBACK_SECONDS_AFTER_A_STOP)
        else:
            logger.warning(
                "Turn %s no longer waits for a callback or a sink, which is slow or blocked.",
                self.replica.record.id,
            )
        self._take(Input.DEADLINE, Ending(error=failures.TIMED_OUT))

    def _unstored(self, error: ErrorInfo) -> Event:
        return failures.unstored_event(self.replica.record.id, error)

    def _last_events(self) -> list[Event]:
        return [self._failure] if self._failure else self._outlet.withheld or []

    # The producer's thread

    def _roll_back(self, undo: Callable[[], object] | None) -> None:
        with self._changed:
            if self._state is not State.CLAIMED:  # A reader has launched it.
                return
            self.stop(failures.ROLLED_BACK)
        if undo is not None:
            self.wait(self._services.settings.lease)
            undo()

    def _start_producer_thread(self) -> threading.Thread | None:
        try:
            return start_thread(
                "producer", partial(self._variables.copy().run, self._produce_quietly)
            )
        except RuntimeError:
            logger.exception("There is no thread to be had for turn %s.", self.replica.record.id)
            self._leave_user_code("producer")
            self.stop(failures.NO_ROOM)
            return None

    def _produce_quietly(self) -> None:
        with suppress(Exception, SystemExit):  # It has been logged, and the turn has its error.
            self._produce()

    def _produce(self) -> None:
        pub = self._pub
        try:
            try:
                with self._producing_context:
                    if self._sinks is not None:
                        self._sinks.open()
                    self._services.replicator.allow_recovery(self.replica)
                    pub.raise_if_cancelled()
                    own = partial(self._services.produce, self.replica.record)
                    call_producer(self._job.produce or own, pub)
            finally:
                self._leave_user_code("producer")
            pub.finish()
        except TurnCancelled:
            pub.cancel(self._ending.error)
        except BaseException as failure:
            pub.fail(failure)
            raise

    def _on_ending(self, ending: Ending) -> None:
        """The publisher calls this on whichever thread ended it, which may serve other turns."""
        me = threading.current_thread()
        self._gate.stop()  # Only now, or a producer that caught `TurnCancelled` could publish on.
        with self._changed:
            if Input.RETURNED not in TRANSITIONS[self._state]:
                return
            # The ender just goes on. The producer's thread takes its place, since an earlier ender
            # may be stuck in a cancel callback. Any other thread leaves the work to a new one.
            becomes_ender = me is self._producer
            if me is not self._ender:
                self._ender = me if becomes_ender else None
            self._take(Input.RETURNED, ending)
        if becomes_ender:
            self._do_steps()

    # The ender's thread

    def _ensure_ender(self) -> None:
        if self._step is not None and self._ender is None:
            with suppress(RuntimeError):  # There is no thread to be had. The timer tries again.
                self._ender = start_thread("ender", self._do_steps)

    def _do_steps(self) -> None:
        me = threading.current_thread()
        try:
            while (step := self._next_step(me)) is not None:
                _STEPS[step](self)
        except BaseException as failure:  # On a main thread, a signal can raise at any moment.
            with self._changed:
                if self._ender is me:
                    self._ender = None
                    if self._state is State.STORING and self.replica.seal is None:
                        if not self._outlet.withheld:  # The ending may be what cannot be sent.
                            self._ending = Ending(error=public_error(failure))
                        self._step = Action.WRITE_ENDING
                    self._ensure_ender()
            raise

    def _next_step(self, me: threading.Thread) -> Action | None:
        with self._changed:
            self._changed.wait_for(lambda: self._ender is not me or self._step or self.has_ended)
            if self._ender is not me:
                return None
            step, self._step = self._step, None
            self._deadline = self._deadline_from_now()
            return step

    def _cancel_producer(self) -> None:
        with self._user_code("on_cancel"):
            self._pub.cancel(self._ending.error)

    def _force_cancel(self) -> None:
        self._pub.cancel(self._ending.error, wake=False)
        self._gate.stop()
        self._take(Input.RETURNED, self._ending)  # The publisher may be blocked in its own ending.

    def _call_on_finish(self) -> None:
        ending, on_finish = self._ending, self._job.on_finish
        if on_finish is not None:
            with self._user_code("callback"):
                ending = self._variables.copy().run(self._save, on_finish)
        self._take(Input.SAVED, ending)

    def _save(self, on_finish: OnFinish) -> Ending:
        """Return how the turn ends after `on_finish`."""
        ending, replica, services = self._ending, self.replica, self._services
        # A process that was frozen must first learn whether `on_lost` has the turn by now.
        services.replicator.confirm_lease(replica, 0, lambda: self.has_ended)
        try:
            if not (replica.is_refused or services.replicator.is_erased(replica)):
                with self._saving_context:
                    on_finish(self._pub.preview(ending))
        except BaseException as failure:
            logger.exception("on_finish failed for turn %s.", replica.record.id)
            self._note_callback_error(failure)
            return Ending(error=public_error(failure))
        return ending

    def _write_ending(self) -> None:
        replica, settings = self.replica, self._services.settings
        if not self._outlet.withheld:
            self._outlet.withheld = []
            self._pub.send_ending(self._ending)
        seal = seal_for(
            replica, settings, self._ending, self._outlet.withheld, self._pub.has_pending
        )
        self._services.replicator.seal(replica, seal, release=settings.on_end is None)

    def _call_on_end(self) -> None:
        replica, debts = self.replica, self._services.debts
        if self._services.settings.on_end is None or replica.seal is None:
            self._take(Input.REPORTED)
            return
        if not replica.is_sealed:
            logger.warning(
                "on_end gets an ending of turn %s that the store lacks.", replica.record.id
            )
        record = replica.record._replace(
            ending=replica.seal.last.ending, ended_at=replica.seal.ended_at
        )
        whole = TurnLog(record.id)  # Readers do not have the ending yet, and `on_end` needs it.
        whole.extend(replica.log.events[: replica.log.published] + self._last_events(), final=True)
        with self._user_code("callback"):
            failure = contextvars.Context().run(debts.pay_now, record, whole)
        is_paid = self._has_on_end_returned = failure is None
        if failure is not None and self._services.settings.eager:
            self._note_callback_error(failure)
        del failure  # Its traceback refers to this frame.
        if not (self._take(Input.REPORTED) and is_paid):  # Otherwise the release tells the store.
            debts.report((record.id, "on_end"), is_paid, attempt=0)

    def _note_callback_error(self, error: BaseException) -> None:
        if (errors := self._callback_errors) is not None:
            errors.append(error)

    def _tell_sinks(self) -> None:
        try:
            with self._user_code("sink"):
                if self._failure is not None:  # The producer may not have been stopped yet.
                    self._pub.cancel(failures.PRODUCER_LOST)
                if self._sinks is not None:
                    self._sinks.feed(self._last_events())
                self._end_span()
        finally:
            self._take(Input.TOLD)

    def _end_span(self) -> None:
        if self._failure is not None:
            self._span.end("failed", self._failure.json()["error"]["type"])
        else:
            error = self._ending.error
            self._span.end(name_of(self._ending), error.type if error else None)

    @contextmanager
    def _user_code(self, kind: str) -> Iterator[None]:
        began = time.monotonic()
        self._in_user_code.append(kind)
        try:
            yield
        finally:
            if kind == "callback":
                self.seconds_in_callbacks += time.monotonic() - began
            self._leave_user_code(kind)

    def _leave_user_code(self, kind: str) -> None:
        with self._changed:
            self._in_user_code.remove(kind)
            self._services.on_change(self)


_STEPS: dict[Action, Callable[[Run], None]] = {
    Action.CANCEL_PRODUCER: Run._cancel_producer,
    Action.FORCE_CANCEL: Run._force_cancel,
    Action.CALL_ON_FINISH: Run._call_on_finish,
    Action.WRITE_ENDING: Run._write_ending,
    Action.CALL_ON_END: Run._call_on_end,
    Action.TELL_SINKS: Run._tell_sinks,
}
