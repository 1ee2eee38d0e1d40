"""The handle on one turn."""

import re
import time
from collections.abc import Iterable
from inspect import iscoroutinefunction

from essessey_sync.core.protocols import Sink
from essessey_sync.errors import CannotResume, HubClosed, StoreUnavailable, TooManyTurns
from essessey_sync.hub import verdicts
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.names import ANYONE, Anyone, is_turn_id
from essessey_sync.hub.publisher import Job, OnFinish
from essessey_sync.hub.runtime import Runtime
from essessey_sync.hub.settings import require_positive
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.outbox import split_event_id
from essessey_sync.message.parsed import ParsedStream
from essessey_sync.message.publisher import Producer
from essessey_sync.message.reassemble import settled
from essessey_sync.message.spawn import check_producer
from essessey_sync.message.wire import public_error
from essessey_sync.stores.turns import TurnRecord

_is_number = re.compile(r"[0-9]{1,15}").fullmatch


class Turn:
    """One answer in a stream. A handle never touches the stream's next turn."""

    def __init__(self, runtime: Runtime, record: TurnRecord, *, is_new: bool = False) -> None:
        self.id = record.id
        self.stream_id = record.stream_id
        self.message_id = record.message_id
        self.owner: str | Anyone = ANYONE if record.owner is None else record.owner
        self._get_runtime = runtime.in_this_process
        self._record = record
        self._is_new = is_new  # This handle's maker created the turn.

    @property
    def _runtime(self) -> Runtime:
        return self._get_runtime()

    def __repr__(self) -> str:
        return f"<Turn {self.id} of stream {self.stream_id!r}>"

    def __enter__(self) -> "Turn":
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        """If what leads up to the start fails, free the stream now, not at `claim_timeout`."""
        if exception is not None and self._is_new:
            self._runtime.fail_unclaimed(self.id, public_error(exception))

    def start(
        self,
        produce: Producer,
        *,
        sinks: Iterable[Sink] = (),
        on_finish: OnFinish | None = None,
        max_duration: float | None = None,
    ) -> "Turn":
        """Run `produce(pub)` on a thread. Does nothing if the turn is already claimed or over."""
        job = make_job(produce, sinks, on_finish, max_duration)
        runtime = self._runtime
        try:
            run = runtime.claim(self.id, job, limited=True)
        except (TooManyTurns, HubClosed) as refusal:
            error = verdicts.SHUTDOWN if isinstance(refusal, HubClosed) else verdicts.NO_ROOM
            runtime.fail_unclaimed(self.id, error)  # Frees the stream for the client's retry.
            raise
        except StoreUnavailable as outage:
            outage.while_starting = True
            raise
        if run is not None:
            runtime.launch(run)
        return self

    def events(self, after: str | None = None) -> Cursor:
        """Return the events after an event id, or from the start, and then the live ones.

        An id from an earlier turn of the same stream resumes that turn.
        """
        return self._open(after, limited=True)

    def snapshot(self) -> ParsedStream:
        """Return the turn so far, without waiting for more."""
        message = Accumulator()
        for event in self._runtime.logs.open(self.id).events.copy():
            message.feed(event)
        return message.snapshot()

    def result(self, timeout: float | None = None) -> ParsedStream:
        """Wait for a completed or cancelled turn. Raises `TurnFailed` or TimeoutError."""
        deadline = None if timeout is None else time.monotonic() + timeout
        message = Accumulator()
        with self._open(None, limited=False) as cursor:
            try:
                while batch := cursor.get_batch(deadline and deadline - time.monotonic()):
                    for event in batch:
                        message.feed(event)
            except TimeoutError:
                raise TimeoutError(f"The turn did not end within {timeout} s.") from None
        message.truncate()
        return settled(message.snapshot())

    def cancel(self) -> None:
        """Stop the turn, in whichever process it runs, and wait briefly. Safe to repeat."""
        if not self._record.ended:
            self._runtime.cancel(self.id)

    def _open(self, after: str | None, *, limited: bool) -> Cursor:
        runtime = self._runtime
        turn_id, number = split_event_id(after) if after else (self.id, "0")
        if not (_is_number(number) or number == verdicts.RESERVED_NUMBER):
            raise CannotResume("That is not an event id of this stream.")
        if turn_id != self.id:
            earlier = runtime.store.lookup(turn_id) if is_turn_id(turn_id) else None
            if earlier is None or earlier.stream_key != self._record.stream_key:
                raise CannotResume("That event id is not one that is retained for this stream.")
        if number == verdicts.RESERVED_NUMBER:
            return runtime.readers.open(None, 0, limited=False)
        # Not the log's length: another process can deliver the last events before this one does.
        if (run := runtime.runs.get(turn_id)) and int(number) > len(run.lease.events):
            raise CannotResume("The turn has no event with that id.")
        runtime.keeper.ensure_running()  # A forked child may have only this handle.
        return runtime.readers.open(runtime.logs.open(turn_id), int(number), limited=limited)


class NoTurn(Turn):
    """What a HEAD gets from `create`, or a reconnect whose turn is gone: it never runs."""

    def snapshot(self) -> ParsedStream:
        return ParsedStream(stream_id=self.stream_id, status="truncated")

    def _open(self, after: str | None, *, limited: bool) -> Cursor:
        return self._runtime.readers.open(None, 0, limited=False)


def make_job(
    produce: Producer, sinks: Iterable[Sink], on_finish: OnFinish | None, max_duration: float | None
) -> Job:
    """Check what can be checked before a turn is claimed."""
    check_producer(produce)
    sinks = tuple(sinks)
    if not all(isinstance(sink, Sink) for sink in sinks):
        raise TypeError("Each of `sinks` must have an emit(event) method.")
    if on_finish is not None and (not callable(on_finish) or iscoroutinefunction(on_finish)):
        raise TypeError("on_finish must be a plain function that takes the finished message.")
    if max_duration is not None:
        require_positive("max_duration", max_duration)
    return Job(produce, sinks, on_finish, max_duration)
