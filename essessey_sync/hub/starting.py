"""How the request and its transaction bear on a turn that is created."""

from collections.abc import Callable

from essessey_sync.hub import failures
from essessey_sync.hub.job import Job
from essessey_sync.hub.runtime import NewTurn, Runtime
from essessey_sync.message.wire import public_error


def start(runtime: Runtime, new: NewTurn, job: Job) -> None:
    """Create the turn, and run its producer here."""
    run = runtime.create_claimed(new, job)
    _note_start(runtime, new)
    run.start()


def reserve(
    runtime: Runtime,
    new: NewTurn,
    enqueue: Callable[[], object] | None,
    claim_timeout: float | None,
) -> None:
    """Create the turn, and hand it on: at the commit if there is a transaction."""
    turn_id, reservations = new.record.id, runtime.reservations
    # A script may be gone the moment after, but a server stays to take the next step.
    in_steps = enqueue is not None or runtime.host.request() is not None
    runtime.reserve(new, claim_timeout or runtime.settings.claim_timeout, in_steps=in_steps)
    _note_start(runtime, new)

    def hand_on() -> None:
        try:
            if enqueue is not None:
                enqueue()
        except BaseException as failure:
            runtime.fail_unclaimed(turn_id, public_error(failure))
            raise
        reservations.end_preparing(turn_id)

    def roll_back() -> None:
        runtime.fail_unclaimed(turn_id, failures.ROLLED_BACK)

    is_deferred = not runtime.settings.eager and runtime.host.after_commit(hand_on, roll_back)
    if is_deferred or enqueue is not None:
        reservations.begin_preparing(turn_id)
        if not is_deferred:
            hand_on()


def _note_start(runtime: Runtime, new: NewTurn) -> None:
    if (request := runtime.host.request()) is not None:
        request.started.add(new.record.id)
