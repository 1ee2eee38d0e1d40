"""What the application asked a turn to do."""

from collections.abc import Callable, Iterable, Sequence
from inspect import iscoroutinefunction
from typing import NamedTuple

from essessey_sync.core.protocols import Sink
from essessey_sync.hub.settings import Settings, require_plain, require_positive
from essessey_sync.message.parsed import ParsedStream
from essessey_sync.message.publisher import Producer
from essessey_sync.message.spawn import check_producer

OnFinish = Callable[[ParsedStream], object]


class Job(NamedTuple):
    produce: Producer | None = None  # None is the hub's own, which any process can run.
    sinks: Sequence[Sink] = ()
    on_finish: OnFinish | None = None
    max_duration: float | None = None
    is_retried: bool = False  # Its task continues the message if this turn is lost.


def make_job(
    settings: Settings,
    produce: Producer | None,
    sinks: Iterable[Sink],
    on_finish: OnFinish | None,
    max_duration: float | None,
) -> Job:
    """Check what can be checked before a turn is claimed."""
    if produce is not None:
        check_producer(produce)
    elif settings.producer is None:
        raise TypeError("There is no producer. Pass one here, or give the hub its `producer`.")
    sinks = tuple(sinks)
    if not all(isinstance(sink, Sink) for sink in sinks):
        raise TypeError("Each of `sinks` must have an emit(event) method.")
    if on_finish is not None and (not callable(on_finish) or iscoroutinefunction(on_finish)):
        raise TypeError("on_finish must be a plain function that takes the finished message.")
    if max_duration is not None:
        require_positive("max_duration", max_duration)
    return Job(produce, sinks, on_finish, max_duration)


def check_queueing(enqueue: object, claim_timeout: float | None) -> None:
    if enqueue is not None:
        require_plain("enqueue", enqueue)
    if claim_timeout is not None:
        require_positive("claim_timeout", claim_timeout)
