"""Every error that the library raises."""

from collections.abc import Sequence
from typing import Any


class EssesseyError(Exception):
    """The base of all our errors. `code` names the cause on the wire and in HTTP answers."""

    code = "internal_error"


class ConfigurationError(EssesseyError, ValueError):
    """A setting is wrong, or cannot work on this server."""


class PublicError(EssesseyError):
    """An error whose text may be shown to the client. Any other's goes only to the log."""

    code = "application_error"


# Delivery


class SinkClosed(EssesseyError):
    """The sink takes no more events."""


class SlowConsumer(EssesseyError):
    """The reader fell too far behind, and later events were not kept for it."""

    code = "slow_consumer"


class EventsLost(EssesseyError):
    """The transport lost events, so reading on would leave a hole."""

    code = "events_lost"


class EventTooLarge(EssesseyError, ValueError):
    """One event is over the reader's or the transport's size limit."""

    code = "event_too_large"


class TransportError(EssesseyError, ConnectionError):
    """A connection failed, or its other end did not answer as the protocol says."""

    code = "transport_error"


class PartialDelivery(ExceptionGroup[Exception], EssesseyError):
    """Some sinks of a `MultiSink` failed, and at least one took the event."""

    def derive(self, excs: Sequence[Any], /) -> Any:
        return PartialDelivery(self.message, excs)


# Producing


class ProtocolError(EssesseyError, ValueError):
    """The producer asked for something that a turn cannot hold."""


class TurnCancelled(EssesseyError):
    """The turn was stopped from outside. Let it propagate: the turn has its ending."""

    code = "cancelled"


class TurnTooLarge(PublicError):
    """The turn is over the hub's `max_turn_bytes`."""

    code = "turn_too_large"


class TooManyRounds(PublicError):
    """The model still called tools after `tool_loop`'s `max_rounds`."""

    code = "too_many_rounds"


class UpstreamError(EssesseyError):
    """The provider reported an error, or its stream was cut off.

    `partial` is the `Round` so far, and `error` the provider's own error object, if it sent one.
    """

    code = "upstream_error"

    def __init__(self, message: str, partial: Any = None, error: Any = None) -> None:
        super().__init__(message)
        self.partial = partial
        self.error = error


# Consuming


class ReadError(EssesseyError):
    """A turn gave no finished message. `partial` is the `ParsedStream` of what arrived."""

    def __init__(self, message: str, partial: Any = None) -> None:
        super().__init__(message)
        self.partial = partial


class TurnFailed(ReadError):
    """The turn ended with an `error` event."""


class InvalidStreamEvent(ReadError):
    """An event came that cannot follow those before it."""

    code = "invalid_stream_event"


class StreamClosedBeforeTerminal(ReadError):
    """The source ended with no terminal event."""

    code = "truncated"


class UnsupportedFormat(EssesseyError, ValueError):
    """Stored data is not ours, or was written by a newer release."""


# The hub


class TurnNotFound(EssesseyError, LookupError):
    """This owner has no such stream, or its turns have expired."""

    code = "turn_not_found"


class TooLong(EssesseyError, ValueError):
    """An owner, an id or a turn's metadata is over its size limit."""

    code = "too_long"


class TurnInProgress(EssesseyError):
    """The stream already has a live turn."""

    code = "turn_in_progress"


class TurnSuperseded(EssesseyError):
    """The turn cannot be continued, because the stream has a later one."""

    code = "turn_superseded"


class BadAnswer(EssesseyError, ValueError):
    """The approvals and results do not fit the turn's pending calls."""

    code = "bad_answer"


class TooManyOwnerTurns(EssesseyError):
    """The owner already has `max_turns_per_owner` live turns."""

    code = "too_many_owner_turns"


class CannotResume(EssesseyError):
    """The event id is not one that is retained for this stream."""

    code = "cannot_resume"


class Unavailable(EssesseyError):
    """The hub cannot do this now; a later try may work."""

    code = "unavailable"


class TooManyTurns(Unavailable):
    """This process already runs `max_turns` producers."""

    code = "too_many_turns"


class TooManyReaders(Unavailable):
    """This process already serves `max_readers` readers."""

    code = "too_many_readers"


class Recovering(Unavailable):
    """The reader has had a turn that was lost, and the one that recovers it has not begun."""

    code = "recovering"


class StoreUnavailable(Unavailable):
    """The store cannot be reached or written."""

    code = "store_unavailable"
    while_starting = False  # A client that retries would start the turn again, not resume it.


class HubClosed(Unavailable):
    """The hub is shutting down and starts no more turns."""

    code = "shutdown"
