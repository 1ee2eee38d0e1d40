"""The errors with which the hub itself ends a turn."""

from msgspec.structs import replace

from essessey_sync.core.event import Event
from essessey_sync.message import wire
from essessey_sync.message.outbox import join_event_id
from essessey_sync.message.parsed import ErrorInfo
from essessey_sync.stores import turns

HANDED_OVER = "handed_over"  # The ending of a turn that a stopping worker leaves to another.
WILL_BE_RECOVERED = HANDED_OVER, turns.RECOVERING

LOST_NUMBER = "lost"  # In the id of a reaped turn's error, where other events have their number.

PRODUCER_LOST = ErrorInfo(turns.PRODUCER_LOST, "The process that was producing the answer is gone.")
NEVER_CLAIMED = ErrorInfo(turns.NEVER_CLAIMED, "No worker took up the turn in time.")
STORE_UNAVAILABLE = ErrorInfo("store_unavailable", "The store was unavailable for too long.")
STORE_LOST_TURN = ErrorInfo("store_unavailable", "The store no longer has the whole turn.")
START_REFUSED = ErrorInfo("store_unavailable", "The store was unavailable when the turn began.")
SHUTDOWN = ErrorInfo("shutdown", "The server shut down before the answer was finished.")
HANDING_OVER = replace(SHUTDOWN, recovering=True)
TIMED_OUT = ErrorInfo("max_duration", "The answer took longer than its time limit.")
ROLLED_BACK = ErrorInfo("rolled_back", "The transaction that started the turn was rolled back.")
NO_ROOM = ErrorInfo("too_many_turns", "The server had no room to start the answer.")
ERASED = ErrorInfo("erased", "The answer was deleted.")
SINK_DROPPED = ErrorInfo("events_lost", "This sink refused an event, and gets no more of the turn.")


def reaped_event(turn_id: str, ending: str) -> Event:
    """Return the terminal event of a turn that the store reaped with this ending."""
    if ending == "erased":
        return unstored_event(turn_id, ERASED)
    error = NEVER_CLAIMED if ending == turns.NEVER_CLAIMED else PRODUCER_LOST
    payload = wire.payload(wire.ERROR, error=replace(error, recovering=ending == turns.RECOVERING))
    return Event(wire.ERROR, payload, join_event_id(turn_id, LOST_NUMBER))


def unstored_event(turn_id: str, error: ErrorInfo) -> Event:
    """Return an error with no id, so that a later resume gets what the store says.

    Its payload names the turn instead, for a transport on which several turns mix.
    """
    return Event(wire.ERROR, wire.payload(wire.ERROR, error=error, epoch=turn_id))
