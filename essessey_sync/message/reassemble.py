"""From events to the finished message."""

import logging
from collections.abc import Iterable

from essessey_sync.core.event import Event
from essessey_sync.errors import EssesseyError, StreamClosedBeforeTerminal, TurnFailed
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.parsed import ErrorInfo, ParsedStream

logger = logging.getLogger(__name__)


def reassemble(source: Iterable[Event]) -> ParsedStream:
    """Read `source` up to its terminal event, and leave it open.

    A bad event or a failing source does not raise: `status` and `error` say what happened.
    """
    accumulator = Accumulator()
    feed = accumulator.feed
    events = iter(source)
    event = None
    try:
        for event in events:
            feed(event)
            if accumulator.status != "streaming":
                break
    except Exception as failure:
        check_event(event)
        logger.warning("The source failed before the turn ended.", exc_info=True)
        accumulator.truncate(source_error(failure))
    accumulator.truncate()
    return accumulator.snapshot()


def check_event(event: object) -> None:
    """Explain a failure that came from reading something other than events."""
    if event is not None and not hasattr(event, "event"):
        raise TypeError(
            f"Expected events, and got {type(event).__name__}. "
            "Wrap SSE bytes in essessey_sync.sse.SSESource, or publish text from spawn(produce)."
        ) from None


def source_error(failure: BaseException) -> ErrorInfo:
    """Describe the exception of a source that failed in mid-turn."""
    if isinstance(failure, EssesseyError) and failure.code != EssesseyError.code:
        return ErrorInfo(failure.code, str(failure))
    return ErrorInfo("source_error", f"{type(failure).__name__}: {failure}")


def settled(message: ParsedStream) -> ParsedStream:
    """Return a completed or cancelled turn, and raise for any other."""
    if message.status in ("completed", "cancelled"):
        return message
    cause = f" ({message.error.type}: {message.error.message})" if message.error else ""
    if message.status == "failed":
        raise TurnFailed(f"The turn failed{cause}", message)
    raise StreamClosedBeforeTerminal(f"The stream does not hold a whole turn{cause}", message)
