"""Continuing a message in a new turn: after answers, after a loss, or for a task's retry."""

import logging
import time
from contextlib import suppress

from essessey_sync.errors import (
    BadAnswer,
    Recovering,
    StoreUnavailable,
    TurnInProgress,
    TurnSuperseded,
    Unavailable,
)
from essessey_sync.hub import failures
from essessey_sync.hub.job import Job
from essessey_sync.hub.run import Run
from essessey_sync.hub.runtime import NewTurn, Runtime
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.message.opening import Answers, Ids, opening_events
from essessey_sync.message.publisher import mint_id
from essessey_sync.stores.turns import TurnRecord

logger = logging.getLogger(__name__)

_FINAL = "completed", "cancelled"
_LOST = failures.PRODUCER_LOST.type, failures.SHUTDOWN.type


def next_turn(
    runtime: Runtime,
    earlier: TurnRecord,
    answers: Answers | None = None,
    *,
    is_recovery: bool = False,
    going_back_to: TurnRecord | None = None,
) -> NewTurn:
    """Return the turn that would follow `earlier`, which has ended, and carry its blocks over.

    With no `answers`, pending calls stay so.
    """
    record = earlier._replace(
        id=mint_id(),
        started_at=time.time(),
        has_on_end=earlier.has_on_end or runtime.settings.on_end is not None,
        part=earlier.part + 1,
        previous=earlier.id,
        recoveries=earlier.recoveries + is_recovery,
        recoverable=False,
        stopped=False,
        ending="",
        ended_at=0.0,
    )
    ids = Ids(record.id, record.message_id, record.stream_id, record.model, record.part)
    opening = opening_events(
        runtime.follower.look_at(going_back_to or earlier).events, ids, answers
    )
    limit = runtime.settings.max_turn_bytes
    if answers and any(answers) and sum(len(event.data) for event in opening) > limit:
        raise BadAnswer(f"With these answers the message would be over the limit of {limit} bytes.")
    return NewTurn(record, opening, is_limited=not is_recovery)


def require_newest(runtime: Runtime, record: TurnRecord) -> TurnRecord:
    """Return the turn as it is now, if it can be continued. The store has the last word."""
    newest = runtime.store.newest(record.stream_key)
    if newest is None or newest.id != record.id:
        raise TurnSuperseded("This turn is no longer the newest of its stream.")
    if record.ending and (run := runtime.runs.get(record.id)) is not None:
        run.hurry(0)  # The caller is its `on_end`, for which the stream would wait.
        run.wait(runtime.settings.lease)
        newest = runtime.store.lookup(record.id) or newest
    if not newest.ending:
        raise TurnInProgress("The turn has not ended, so it cannot be continued yet.")
    return newest


def restore_pause(runtime: Runtime, paused: TurnRecord, undone: TurnRecord) -> None:
    """The part that took the answers has failed before it began, so ask for them again."""
    with suppress(TurnSuperseded, Unavailable):
        new = next_turn(runtime, undone, going_back_to=paused)._replace(is_limited=False)
        run = runtime.create_claimed(new, Job(lambda pub: None), limited=False)
        run.launch()
        run.wait(runtime.settings.lease)


def recover(runtime: Runtime, lost: TurnRecord) -> None:
    """Start the next part with the hub's producer, unless something else has come first."""
    if lost.stopped:
        _stop_in_the_gap(runtime, lost)
        return
    with suppress(TurnSuperseded):
        require_newest(runtime, lost)
        run = runtime.create_claimed(next_turn(runtime, lost, is_recovery=True), Job())
        logger.warning("Turn %s is recovered as turn %s.", lost.id, run.replica.record.id)
        run.start()


def cancel(runtime: Runtime, record: TurnRecord) -> None:
    """Stop a turn, and the part that recovers it."""
    while True:
        if record.ending and record.ending not in _FINAL:
            runtime.store.request_cancel(record.id)  # So that no retried task continues it.
        elif not record.ending:
            runtime.cancel(record.id)
            if runtime.settings.producer is None and not record.recoverable:
                return
            with suppress(StoreUnavailable):  # A turn that runs here has stopped all the same.
                record = runtime.store.lookup(record.id) or record
        if record.ending not in failures.WILL_BE_RECOVERED or _stop_in_the_gap(runtime, record):
            return
        if (later := last_part(runtime, record)) is None or later.id == record.id:
            return
        record = later


def recovered_part(runtime: Runtime, record: TurnRecord) -> TurnRecord | None:
    """Return the turn that a reader goes on with, once it has had the whole of this one."""
    if record.ending not in failures.WILL_BE_RECOVERED:
        return None
    last = last_part(runtime, record)
    if last is not None and last.id == record.id:
        raise Recovering("The answer's process was lost, and another will go on with it.")
    if last is None:  # A new question has come, before the recovery or after it.
        parts = (each for each in runtime.store.owned(record.owner_key) if _follows(each, record))
        last = next(parts, None)
    return last


def next_log(runtime: Runtime, turn_id: str) -> TurnLog | None:
    """Return the log of `recovered_part`."""
    ended = runtime.store.lookup(turn_id)
    if ended and not ended.ending:  # Its readers here can have the ending before the store.
        raise Recovering("The answer's process is stopping, and another will go on with it.")
    part = ended and recovered_part(runtime, ended)
    return part and runtime.follower.open(part.id)


def last_part(runtime: Runtime, record: TurnRecord) -> TurnRecord | None:
    """Return the stream's newest turn, if it is this one or a later part of its message."""
    newest = runtime.store.newest(record.stream_key)
    return newest if newest and (newest.id == record.id or _follows(newest, record)) else None


def claim_for_retry(runtime: Runtime, turn_id: str, job: Job) -> Run | None:
    """Continue the message if its last turn has failed, or turns out to be lost."""
    settings = runtime.settings
    # A holder that is alive renews its lease within this time, and a dead one's lapses.
    patience = time.monotonic() + settings.lease
    record = runtime.store.lookup(turn_id)
    while last := record and last_part(runtime, record):
        if last.ending:
            error = runtime.follower.look_at(last).snapshot().error
            if error is None or last.stopped or error.type == failures.ROLLED_BACK.type:
                break
            is_recovery = error.type in _LOST
            if is_recovery and last.recoveries >= settings.max_recoveries:
                break
            with suppress(TurnSuperseded):
                new = next_turn(runtime, last, is_recovery=is_recovery)
                return runtime.create_claimed(new, job, limited=False)
        elif time.monotonic() > patience + (settings.outage_limit if last.overdue else 0):
            break
        time.sleep(settings.sweep_interval / 4)
    return None


def _follows(later: TurnRecord, earlier: TurnRecord) -> bool:
    is_same = (later.stream_key, later.message_id) == (earlier.stream_key, earlier.message_id)
    return is_same and later.part > earlier.part


def _stop_in_the_gap(runtime: Runtime, lost: TurnRecord) -> bool:
    """Take the recovery's place with a part that is cancelled. False if another part came first."""
    try:
        runtime.create_cancelled(next_turn(runtime, lost))
    except TurnSuperseded:
        return False
    return True
