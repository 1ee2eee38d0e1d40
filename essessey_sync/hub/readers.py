"""The open cursors of one process."""

import threading
import weakref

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
        logs = set()
        for cursor in self.all():
            log = cursor.log
            if cursor.resumable and log is not None and not (log.local or log.ended):
                cursor.close()
                logs.add(log)
        for log in logs:
            log.notify()

    def release_waiting(self) -> None:
        """Let go of those who hold a thread while they wait for a turn that has not ended."""
        for cursor in self.all():
            if not cursor.taken_over and (log := cursor.log) is not None and not log.ended:
                cursor.close()

    def _remove(self, cursor: Cursor, log: TurnLog) -> None:
        with self._lock:
            if cursor in self._cursors:
                self._cursors.remove(cursor)
                log.readers -= 1
