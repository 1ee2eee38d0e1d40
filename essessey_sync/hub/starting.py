"""How the request and its transaction bear on a turn that is created."""

from collections.abc import Callable
from functools import partial

from essessey_sync.hub import failures
from essessey_sync.hub.job import Job
from essessey_sync.hub.runtime import NewTurn, Runtime
from essessey_sync.message.parsed import ErrorInfo
from essessey_sync.message.wire import public_error

Undo = Callable[[], object] | None
"""Called once the turn has failed at a rollback or in `enqueue`, and so has never begun."""


def start(runtime: Runtime, new: NewTurn, job: Job, undo: Undo = None) -> None:
    """Create the turn, and run its producer here."""
    run = runtime.create_claimed(new, job)
    _note_start(runtime, new)
    run.start(undo)


def reserve(
    runtime: Runtime,
    new: NewTurn,
    enqueue: Callable[[], object] | None,
    claim_timeout: float | None,
    undo: Undo = None,
) -> None:
    """Create the turn, and hand it on: at the commit if there is a transaction."""
    turn_id, reservations = new.record.id, runtime.reservations
    # A script may be gone the moment after, but a server stays to take the next step.
    in_steps = enqueue is not None or runtime.host.request() is not None
    runtime.reserve(new, claim_timeout or runtime.settings.claim_timeout, in_steps=in_steps)
    _note_start(runtime, new)

    def fail(error: ErrorInfo) -> None:
        if runtime.fail_unclaimed(turn_id, error) and undo is not None:
            undo()

    def hand_on() -> None:
        try:
            if enqueue is not None:
                enqueue()
        except BaseException as failure:
            fail(public_error(failure))
            raise
        reservations.end_preparing(turn_id)

    roll_back = partial(fail, failures.ROLLED_BACK)
    if runtime.settings.eager or not runtime.host.after_commit(hand_on, roll_back):
        if enqueue is None:  # A `with` block may be about to begin.
            reservations.end_preparing(turn_id, at_once=False)
        else:
            hand_on()


def _note_start(runtime: Runtime, new: NewTurn) -> None:
    if (request := runtime.host.request()) is not None:
        request.started.add(new.record.id)
