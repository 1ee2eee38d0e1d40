"""Any source of events in another form, translated for its one reader."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from essessey_sync.core.event import Event
from essessey_sync.core.memory import SliceSource
from essessey_sync.core.protocols import BATCH_LIMIT, WaitingSource, close_if_closable
from essessey_sync.dialects.translation import AnyTranslation, Form, Translation, WatchTranslation
from essessey_sync.message.reassemble import check_event


def translated(source: Iterable[Event], form: Form, past: Sequence[Event] = ()) -> Iterable[Event]:
    """The result closes `source`, and can wait with a timeout if that can. `past` came before."""
    if form == Form():
        return source
    # Our wire can mix turns, whose blocks have the same indexes.
    translation = WatchTranslation(form) if form.dialect is None else Translation(form)
    translation.feed(past)
    if isinstance(source, list | tuple):
        source = SliceSource(source)
    if isinstance(source, WaitingSource):
        return _Waiting(source, translation)
    return _Plain(source, translation)


def _one_by_one(translation: AnyTranslation, events: Iterable[Event]) -> Iterator[Event]:
    """A source from outside may break the rules that merging a batch relies on."""
    for event in events:
        check_event(event)
        yield from translation.feed((event,))


class _Plain:
    def __init__(self, source: Iterable[Event], translation: AnyTranslation) -> None:
        self._source = source
        self._translation = translation

    def __iter__(self) -> Iterator[Event]:
        yield from _one_by_one(self._translation, self._source)
        yield from self._translation.finish()

    def close(self) -> None:
        close_if_closable(self._source)


class _Waiting(WaitingSource):
    def __init__(self, source: WaitingSource, translation: AnyTranslation) -> None:
        self._source = source
        self._translation = translation
        self._ready: deque[Event] = deque()
        self._is_over = False

    def get_batch(self, timeout: float | None = None, limit: int = BATCH_LIMIT) -> list[Event]:
        deadline = None if timeout is None else time.monotonic() + timeout
        while not (self._ready or self._is_over):
            batch = self._source.get_batch(deadline and max(0, deadline - time.monotonic()))
            self._ready += _one_by_one(self._translation, batch)
            if not batch:
                self._is_over = True
                self._ready += self._translation.finish()
            elif not self._ready and deadline and time.monotonic() > deadline:
                raise TimeoutError(f"No event came within {timeout} s.")
        return [self._ready.popleft() for _ in range(min(limit, len(self._ready)))]

    def close(self) -> None:
        self._source.close()
