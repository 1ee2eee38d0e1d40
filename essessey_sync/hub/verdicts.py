"""The errors with which the hub itself ends a turn."""

from essessey_sync.core.event import Event
from essessey_sync.message import wire
from essessey_sync.message.outbox import join_event_id
from essessey_sync.message.parsed import ErrorInfo
from essessey_sync.stores import turns

RESERVED_NUMBER = "lost"

PRODUCER_LOST = ErrorInfo(turns.PRODUCER_LOST, "The process that was producing the answer is gone.")
NEVER_CLAIMED = ErrorInfo(turns.NEVER_CLAIMED, "No worker took up the turn in time.")
STORE_UNAVAILABLE = ErrorInfo("store_unavailable", "The store was unavailable for too long.")
STORE_LOST_TURN = ErrorInfo("store_unavailable", "The store no longer has the whole turn.")
SHUTDOWN = ErrorInfo("shutdown", "The server shut down before the answer was finished.")
TIMED_OUT = ErrorInfo("max_duration", "The answer took longer than its time limit.")
ROLLED_BACK = ErrorInfo("rolled_back", "The transaction that started the turn was rolled back.")
INTERRUPTED = ErrorInfo("internal_error", "The producer was interrupted as the turn ended.")
NO_ROOM = ErrorInfo("too_many_turns", "The server had no room to start the answer.")


def recorded(turn_id: str, verdict: str) -> Event:
    """Return the event for the verdict with which a store reaped a turn."""
    error = NEVER_CLAIMED if verdict == turns.NEVER_CLAIMED else PRODUCER_LOST
    return Event(wire.ERROR, unrecorded(error).data, join_event_id(turn_id, RESERVED_NUMBER))


def unrecorded(error: ErrorInfo) -> Event:
    """Return an error with no id, so that a later resume gets what the store says."""
    return Event(wire.ERROR, wire.payload(wire.ERROR, error=error))


def error_of(verdict: Event) -> ErrorInfo:
    return ErrorInfo(**verdict.json()["error"])
