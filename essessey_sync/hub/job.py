"""What the application asked a turn to do."""

from collections.abc import Callable, Iterable, Sequence
from inspect import iscoroutinefunction
from typing import NamedTuple

from essessey_sync.core.protocols import Sink
from essessey_sync.hub.settings import require_positive
from essessey_sync.message.parsed import ParsedStream
from essessey_sync.message.publisher import Producer
from essessey_sync.message.spawn import check_producer

OnFinish = Callable[[ParsedStream], object]


class Job(NamedTuple):
    produce: Producer
    sinks: Sequence[Sink] = ()
    on_finish: OnFinish | None = None
    max_duration: float | None = None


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
