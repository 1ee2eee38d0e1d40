"""What a dialect is: another client's protocol, written against the changes to a message."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

from essessey_sync.core.event import Event
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.changes import Change


class Reading(NamedTuple):
    """The turn that a translator is made for."""

    message: Accumulator
    """The message so far, without what is hidden. It already holds the change being translated.

    Its `status`, `error`, `stop_reason` and `usage` say how the turn ended, and `snapshot()` gives
    a `ParsedStream`. Read it, and never feed it.
    """
    turn_id: str = ""  # Empty for a source that is not a hub's.
    in_watch: bool = False  # Other turns share the connection, which outlasts this one.


class Translator(ABC):
    """Turns the changes of one turn into SSE events, on one thread at a time.

    It gets `TurnStarted` first, unless the turn was lost before its start, and `TurnEnded` last.
    An event with an empty name is sent unnamed. Leave ids to the library.

    A process has one translator for all the live readers of a turn. A reader who comes late gets
    the past from a new one, with one `ContentAdded` for each block, and then joins the others. So
    what a client holds after `flush` must not depend on how the content was split.
    """

    @abstractmethod
    def translate(self, change: Change) -> Iterable[Event]:
        """Return the events for one change, or keep it in mind for `flush`."""

    def flush(self) -> Iterable[Event]:
        """Return what was held back. It is called after each batch of changes."""
        return ()

    def rejoin(self) -> Iterable[Event]:
        """Return what opens a response to a client that already has the changes so far.

        Their events were dropped. That happens on a resume, and for the POST that continues a
        message.
        """
        return ()


class Dialect(ABC):
    """A protocol for `sse_response(dialect=...)`.

    Readers share one translation if their dialects are equal. So make the object once, or make it
    a frozen dataclass, and keep out of it whatever belongs to one reader.
    """

    headers: ClassVar[Mapping[str, str]] = {}
    """Added to the response's."""

    resumes: ClassVar[bool] = False
    """Whether the client reconnects by itself, and sends `Last-Event-ID`.

    If it does, the last event of each batch has an id, and a reader gets what came after its id.
    It may get a batch again that it had in part. A turn that will be recovered ends with
    `message.error.recovering`, and the client's next request gets the whole of the next part. Only
    such a dialect can serve a watch. In both cases a message can begin again, so what is sent for
    `TurnStarted` must replace what the client has of that message.

    If it does not, there are no ids, and a reader gets the whole message. Only the POST that
    continued a message gets just what is new. A recovered part follows on the same connection, as
    if the turn had retracted its unfinished round and gone on.
    """

    is_quick: ClassVar[bool] = False
    """Set it only if the translator never blocks, and takes microseconds for a change.

    It then runs on whichever thread has the event, which may serve other turns. Otherwise it runs
    on a thread of the turn's own, in the framework's context and without a request.
    """

    interval: float = 0.0
    """The least seconds between two batches of a hub's live turn, unless the dialect `is_quick`."""

    @abstractmethod
    def translator(self, reading: Reading) -> Translator:
        """Return a new translator for one turn."""

    def nothing_to_send(self) -> Iterable[Event]:
        """Return the whole response for when there is no turn, or the reader has had all of it.

        With no events the status is 204.
        """
        return ()
