"""The handle on one turn."""

import json
import re
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

from msgspec.structs import replace

from essessey_sync.core.protocols import Sink
from essessey_sync.errors import CannotResume
from essessey_sync.hub import continuing, failures, starting
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.job import OnFinish, check_queueing, make_job
from essessey_sync.hub.names import ANYONE, Anyone, is_turn_id
from essessey_sync.hub.runtime import Runtime
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.joining import is_recovering
from essessey_sync.message.opening import Answers
from essessey_sync.message.outbox import split_event_id
from essessey_sync.message.parsed import ParsedStream, Status
from essessey_sync.message.publisher import Producer, mint_id
from essessey_sync.message.reassemble import settled
from essessey_sync.message.wire import public_error
from essessey_sync.stores.turns import TurnRecord

_is_number = re.compile(r"[0-9]{1,15}").fullmatch
_STATUSES: dict[str, Status] = {"": "streaming", "completed": "completed", "cancelled": "cancelled"}
_ENDED_IN_FORMAT_1 = "ended"  # Which does not say how.


class Turn:
    """One answer in a stream. A handle never touches the stream's next turn."""

    def __init__(self, runtime: Runtime, record: TurnRecord, log: TurnLog | None = None) -> None:
        """`log` is the whole turn, for `on_end`, which runs before the store shows the ending."""
        self.id = record.id
        self.stream_id = record.stream_id
        self.message_id = record.message_id
        self.owner: str | Anyone = ANYONE if record.owner is None else record.owner
        self.part = record.part
        self.metadata: Any = json.loads(record.metadata)
        self.started_at = datetime.fromtimestamp(record.started_at, UTC)
        self._get_runtime = runtime.in_this_process
        self._record = record
        self._log = log

    @property
    def status(self) -> Status:
        """As in `snapshot()`, without reading the turn. It asks the store until the turn ends."""
        record = self._current_record()
        if record is None:
            return "truncated"
        if record.ending == _ENDED_IN_FORMAT_1:
            return self.snapshot().status
        return _STATUSES.get(record.ending, "failed")

    @property
    def ended_at(self) -> datetime | None:
        record = self._current_record()
        return datetime.fromtimestamp(record.ended_at, UTC) if record and record.ending else None

    def __repr__(self) -> str:
        return f"<Turn {self.id} of stream {self.stream_id!r}>"

    def __enter__(self) -> "Turn":
        self.runtime.reservations.begin_preparing(self.id)
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        """If what leads up to the start fails, free the stream now, not at `claim_timeout`."""
        runtime = self.runtime
        if exception is None:
            runtime.reservations.end_preparing(self.id)
        elif not (self.id in runtime.runs or runtime.reservations.is_abandoned(self.id)):
            runtime.fail_unclaimed(self.id, public_error(exception))

    def start(
        self,
        produce: Producer | None = None,
        *,
        sinks: Iterable[Sink] = (),
        on_finish: OnFinish | None = None,
        max_duration: float | None = None,
    ) -> "Turn":
        """Run `produce(pub)` on a thread. Does nothing if the turn is already claimed or over."""
        job = make_job(self.runtime.settings, produce, sinks, on_finish, max_duration)
        if (run := self.runtime.claim_or_fail(self.id, job)) is not None:
            run.start()
        return self

    def proceed(
        self,
        produce: Producer | None = None,
        *,
        approvals: Mapping[str, bool | str] | None = None,
        results: Mapping[str, object] | None = None,
        sinks: Iterable[Sink] = (),
        on_finish: OnFinish | None = None,
        max_duration: float | None = None,
        enqueue: "Callable[[Turn], object] | None" = None,
        claim_timeout: float | None = None,
    ) -> "Turn":
        """Start the turn that continues this one's message, with an answer for each pending call.

        An approval is True, False, or text as the reason for a denial. With `enqueue`, the turn is
        left for `hub.run`, as in `hub.create`. Raises `BadAnswer` or `TurnSuperseded`.
        """
        runtime = self.runtime
        check_queueing(enqueue, claim_timeout)
        if enqueue is None:
            job = make_job(runtime.settings, produce, sinks, on_finish, max_duration)
        elif produce or sinks or on_finish or max_duration:
            raise TypeError("With enqueue, the producer and its options go to hub.run in the task.")
        if (instead := instead_of_a_new_turn(runtime, self._record)) is not None:
            return instead
        earlier = continuing.require_newest(runtime, self._record)
        answers = Answers(
            {} if approvals is None else approvals, {} if results is None else results
        )
        new = continuing.next_turn(runtime, earlier, answers)
        turn = Turn(runtime, new.record)
        undo = (
            partial(continuing.restore_pause, runtime, earlier, new.record)
            if any(answers)
            else None
        )
        if enqueue is None:
            starting.start(runtime, new, job, undo)
        else:
            starting.reserve(runtime, new, partial(enqueue, turn), claim_timeout, undo)
        return turn

    def events(self, after: str | None = None) -> Cursor:
        """Return the events after an event id, or from the start, and then the live ones.

        An id from an earlier turn of the same stream resumes that turn. After the last id of one
        that is being recovered comes the whole of the next part.
        """
        return self.open_cursor(after, limited=True)

    def snapshot(self) -> ParsedStream:
        """Return the turn so far, without waiting for more."""
        self.runtime.ensure_keeper()
        log = self._log or self.runtime.follower.look_at(self._record)
        return self._with_ids(log.snapshot())

    def result(self, timeout: float | None = None) -> ParsedStream:
        """Wait for a completed or cancelled turn. Raises `TurnFailed` or TimeoutError."""
        deadline = None if timeout is None else time.monotonic() + timeout
        message = Accumulator()
        with self.open_cursor(None, limited=False) as cursor:
            try:
                while batch := cursor.get_batch(deadline and deadline - time.monotonic()):
                    for event in batch:
                        message.feed(event)
            except TimeoutError:
                raise TimeoutError(f"The turn did not end within {timeout} s.") from None
        message.truncate()
        return settled(self._with_ids(message.snapshot()))

    def cancel(self) -> None:
        """Stop the turn, in whichever process it runs, and wait briefly. Safe to repeat."""
        continuing.cancel(self.runtime, self._record)

    # For the package's HTTP layer. Applications have no need of these two.

    @property
    def runtime(self) -> Runtime:
        return self._get_runtime()

    def open_cursor(self, after: str | None, *, limited: bool) -> Cursor:
        """As `events`. Only a reader that is `limited` can be refused for `max_readers`."""
        runtime = self.runtime
        turn_id, number = split_event_id(after) if after else (self.id, "0")
        if not (_is_number(number) or number == failures.LOST_NUMBER):
            raise CannotResume("That is not an event id of this stream.")
        if turn_id != self.id:
            earlier = runtime.store.lookup(turn_id) if is_turn_id(turn_id) else None
            if earlier is None or earlier.stream_key != self._record.stream_key:
                raise CannotResume("That event id is not one that is retained for this stream.")
        if number == failures.LOST_NUMBER:
            return self._open_after_the_end(turn_id, limited=limited)
        # Not the log's length: another process can deliver the last events before this one does.
        if (run := runtime.runs.get(turn_id)) and int(number) > run.replica.length:
            raise CannotResume("The turn has no event with that id.")
        runtime.ensure_keeper()  # A forked child may have only this handle.
        log = (turn_id == self.id and self._log) or runtime.follower.open(turn_id)
        cursor = runtime.readers.open(log, int(number), limited=limited)
        if cursor.log is None and is_recovering(log.events[-1]):
            return self._open_after_the_end(turn_id, limited=limited)
        return cursor

    def _open_after_the_end(self, turn_id: str, *, limited: bool) -> Cursor:
        runtime = self.runtime
        ended = runtime.store.lookup(turn_id)
        part = ended and continuing.recovered_part(runtime, ended)
        return runtime.readers.open(part and runtime.follower.open(part.id), 0, limited=limited)

    def _current_record(self) -> TurnRecord | None:
        runtime = self.runtime
        if not (self._record.ending or self.id in runtime.runs):
            if (record := runtime.store.lookup(self.id)) is None:
                return None
            self._record = record
        return self._record

    def _with_ids(self, message: ParsedStream) -> ParsedStream:
        """A turn that was lost before its first write has no event that says whose it is."""
        ids = {"stream_id": self.stream_id, "message_id": self.message_id}
        return replace(message, **ids, model=message.model or self._record.model)


class NoTurn(Turn):
    """What a HEAD gets from `create`, or a reconnect whose turn is gone: it never runs."""

    def snapshot(self) -> ParsedStream:
        return ParsedStream(stream_id=self.stream_id, status="truncated")

    def open_cursor(self, after: str | None, *, limited: bool) -> Cursor:
        return self.runtime.readers.open(None, 0, limited=False)


def instead_of_a_new_turn(
    runtime: Runtime, wanted: TurnRecord, *, any_stream: bool = False
) -> Turn | None:
    """A HEAD starts no turn, and a request that is a reconnect gets the one it was reading."""
    request = runtime.host.request()
    if request is not None and request.method == "HEAD":
        return NoTurn(runtime, wanted._replace(id=mint_id()))
    if request is None or not request.last_event_id:
        return None
    turn_id, _ = split_event_id(request.last_event_id)
    runtime.ensure_keeper()
    record = runtime.store.lookup(turn_id) if is_turn_id(turn_id) else None
    if (
        record
        and record.owner == wanted.owner
        and (any_stream or record.stream_id == wanted.stream_id)
    ):
        return Turn(runtime, record)
    # An EventSource repeats its GET for ever, even once its turn is gone.
    return NoTurn(runtime, wanted._replace(id=mint_id())) if request.method == "GET" else None
