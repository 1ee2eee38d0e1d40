"""The open cursors of one process."""

import threading
import weakref
from collections.abc import Callable, Collection

from essessey_sync.errors import TooManyReaders
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.settings import Settings
from essessey_sync.hub.turn_log import TurnLog


class Readers:
    """Counts cursors against the limit. One that is dropped without `close()` stops counting."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.RLock()  # Guards the set. A finalizer may close a cursor under it.
        self._cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()

    def open(self, log: TurnLog | None, position: int, *, limited: bool) -> Cursor:
        """Return a cursor after `position` events. It is closed if the reader has them all."""
        cursor = Cursor(log, position, self._settings, self._remove)
        cursor.has_news()
        if log is not None and cursor.log is not None:
            with self._lock:
                if limited and len(self._cursors) >= self._settings.max_readers:
                    raise TooManyReaders(f"This process already has {len(self._cursors)} readers.")
                self._cursors.add(cursor)
                log.readers += 1
        return cursor

    def all(self) -> list[Cursor]:
        with self._lock:
            return list(self._cursors)

    def release_followers(self) -> None:
        """Let go of those who follow another process's live turn and will reconnect."""
        self._release(lambda cursor, log: cursor.resumable and not (log.local or log.ended))

    def release_waiting(self) -> None:
        """Let go of those who hold a thread while they wait for a turn that has not ended."""
        self._release(lambda cursor, log: not (cursor.taken_over or log.ended))

    def release_erased(self, logs: Collection[TurnLog]) -> None:
        """Let go of those who have yet to read some of these logs' content."""
        self._release(
            lambda cursor, log: log in logs and cursor.position < len(log.events) - log.cut_short
        )

    def _release(self, is_chosen: Callable[[Cursor, TurnLog], bool]) -> None:
        logs = set()
        for cursor in self.all():
            if (log := cursor.log) is not None and is_chosen(cursor, log):
                cursor.close()
                logs.add(log)
        for log in logs:
            log.notify()

    def _remove(self, cursor: Cursor, log: TurnLog) -> None:
        with self._lock:
            if cursor in self._cursors:
                self._cursors.remove(cursor)
                log.readers -= 1
