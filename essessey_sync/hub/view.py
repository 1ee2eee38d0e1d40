"""A turn or a watch in another form, as a log that is fed from the original.

Whatever can serve a log can serve a view, and sees nothing that the view leaves out.
"""

import contextvars
import logging
import sys
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct

from essessey_sync.core.event import Event
from essessey_sync.core.threads import Service
from essessey_sync.dialects.translation import AnyTranslation, Form, Translation, WatchTranslation
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.message.joining import is_recovering
from essessey_sync.message.publisher import Context

logger = logging.getLogger(__name__)

T = TypeVar("T")
_State = Literal["live", "lost", "whole"]  # While it is lost, a turn's next part is yet to come.

_LINGER_SECONDS = 1.0  # How long a view's own thread waits for another event before it ends.
_FEW_EVENTS = 32  # To send so many unmerged costs less than to translate the past again.


class Start(NamedTuple):
    """A reader gets `past`, which is its own, and then the view's log from `position`."""

    past: Sequence[Event]
    position: int


class _Progress(Struct, frozen=True):
    """The view's first `length` events stand for `parts`, the last of them up to `taken`."""

    parts: tuple[TurnLog, ...]
    taken: int = 0
    length: int = 0
    state: _State = "live"


class View:
    """Translates each event once, for all the readers of one form.

    A quick form is translated on the thread that writes the original. Any other has a thread of
    its own, which an event starts and a second of quiet ends.
    """

    __slots__ = (
        "__weakref__",
        "_context",
        "_form",
        "_is_woken",
        "_last_start",
        "_lock",
        "_progress",
        "_service",
        "_translation",
        "log",
        "readers",
    )

    def __init__(
        self, source: TurnLog, form: Form, context: Context, *, had: int = 0, is_watch: bool = False
    ) -> None:
        self.log = TurnLog(source.turn_id)
        self.log.call_at_first_read(source.note_read)
        self.readers = 1  # `Views` counts them, from the one that it is made for.
        self._form = form
        self._context = context
        self._last_start: tuple[int, Start, int] | None = None  # With its `had` and its `length`.
        # A wake-up uses up the watch on the original, so even one with no news needs a step.
        self._is_woken = False
        self._service = None if form.is_quick else Service("view", self._render, self._is_due)
        self._lock = threading.Lock()  # Lets one thread at a time change the two below.
        self._translation: AnyTranslation = (
            WatchTranslation(form) if is_watch else self._translation_for(had)
        )
        self._progress = _Progress((source,))

    @property
    def lost_part(self) -> TurnLog | None:
        """The turn whose recovery the view is waiting for, if it is."""
        progress = self._progress
        return progress.parts[-1] if progress.state == "lost" else None

    @property
    def has_failed(self) -> bool:
        return self.log.ended and self._progress.state != "whole"

    def start_after(self, had: int) -> Start | None:
        """Place a reader who has `had` that many events. None if that is ahead of the view."""
        progress = self.catch_up()
        length = progress.length
        if had and (not length or (len(progress.parts) == 1 and had > progress.taken)):
            return None
        if self._form.dialect is None:
            return Start((), had and bisect_right(self.log.events, had, hi=length, key=_number))
        last = self._last_start
        if last is None or last[0] != had or length - last[2] > _FEW_EVENTS:
            # The view itself began with the past merged, so its first reader needs no other.
            is_first = last is None and not had
            start = Start((), 0) if is_first else Start(self._past(progress, had), length)
            self._last_start = last = had, start, length
        return last[1]

    def catch_up(self) -> _Progress:
        """Translate what is new, on the caller's thread. Raises what the dialect raises."""
        return self._outside_the_request(self._take_news)

    def go_on_with(self, part: TurnLog | None) -> None:
        """Follow the part that recovers `lost_part`. With None, its error stands."""
        if part is None:
            part = TurnLog(self.log.turn_id)
            part.extend([], final=True)
        # With no lock, which a slow dialect may hold. While the view waits, nothing else writes.
        self._progress = _Progress((*self._progress.parts, part), 0, self._progress.length)
        self._on_change()

    def close(self) -> None:
        """Safe on any thread, because it waits for no translation."""
        self.log.extend([], final=True)
        self._progress.parts[-1].unwatch(self._on_change)

    def _on_change(self) -> None:
        try:
            if self._service is None:
                self._take_news()
            else:
                self._is_woken = True
                self._service.ensure_running()
                self._service.wake()
        except Exception:
            self._give_up()

    def _is_due(self) -> bool:
        return self._is_woken

    def _render(self) -> float:
        self._is_woken = False
        try:
            before = self._progress
            if self.catch_up() is not before and self._form.dialect:
                time.sleep(self._form.dialect.interval)
        except Exception:
            self._give_up()
        return 0 if self.log.ended else _LINGER_SECONDS

    def _give_up(self) -> None:
        logger.exception("Turn %s could not be translated, so its readers stop.", self.log.turn_id)
        self.close()

    def _take_news(self) -> _Progress:
        with self._lock:
            while self._progress.state == "live" and not self.log.ended:
                source, taken = self._translate()
                # Only now, so that the writer does not wait for a long past to be translated.
                if taken < source.total:
                    source.watch(self._on_change)
                if source.events.length == taken < source.total:
                    break
                if self._service is not None and not source.ended:  # It waits for its `interval`.
                    self._on_change()
                    break
            return self._progress

    def _translate(self) -> tuple[TurnLog, int]:
        """Returns the log that it has read, and how far."""
        before = self._progress
        source, taken, state = before.parts[-1], before.taken, before.state
        events = source.events.between(taken, source.events.length)
        taken += len(events)
        if taken >= source.total:
            goes_on = not self._form.resumes and events and is_recovering(events[-1])
            state = "lost" if goes_on else "whole"
        elif not events:
            return source, taken
        try:
            translated = self._translation.feed(events)
            if state == "whole":
                translated = [*translated, *self._translation.finish()]
        except BaseException:
            self.close()  # A translator has state, so it cannot be tried again.
            raise
        self._progress = _Progress(before.parts, taken, before.length + len(translated), state)
        if state == "whole":
            self.log.extend(translated, final=True)
        elif len(translated) == 1:  # As for most tokens. It costs less than `extend`.
            self.log.append(translated[0])
        elif translated:
            self.log.extend(translated, final=False)
        return source, taken

    def _past(self, progress: _Progress, had: int) -> list[Event]:
        translation = self._translation_for(had)
        *earlier, current = progress.parts

        def translate() -> list[Event]:
            past = [event for part in earlier for event in translation.feed(part.events.copy())]
            past += translation.feed(current.events.between(0, progress.taken))
            return [*past, *translation.finish()] if progress.state == "whole" else past

        return self._outside_the_request(translate)

    def _translation_for(self, had: int) -> Translation:
        return self._outside_the_request(lambda: Translation(self._form, self.log.turn_id, had=had))

    def _outside_the_request(self, work: Callable[[], T]) -> T:
        """Readers share what is translated, so a dialect must not see any one's request."""
        if self._form.is_quick:
            return work()

        def in_context() -> T:
            with self._context():
                return work()

        return contextvars.Context().run(in_context)


def _number(event: Event) -> int:
    """The hub's own errors have no number, and come last."""
    number = (event.id or "").rpartition(".")[2]
    return int(number) if number.isdigit() else sys.maxsize
