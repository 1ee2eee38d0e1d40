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
        self._lock = threading.RLock()  # Guards `_cursors`. A finalizer may close one under it.
        # With the log that each was opened on. One that reads a view counts as a reader of that.
        self._cursors: weakref.WeakKeyDictionary[Cursor, TurnLog] = weakref.WeakKeyDictionary()

    def open(self, log: TurnLog | None, position: int, *, limited: bool) -> Cursor:
        """Return a cursor after `position` events. It is closed if the reader has them all."""
        cursor = Cursor(log, position, self._settings, self.remove)
        cursor.has_news()
        if log is not None and cursor.log is not None:
            with self._lock:
                if limited and len(self._cursors) >= self._settings.max_readers:
                    raise TooManyReaders(f"This process already has {len(self._cursors)} readers.")
                self._cursors[cursor] = log
                log.readers += 1
        return cursor

    def replace(self, cursor: Cursor, successor: Cursor) -> None:
        """Close `cursor`, and give its place to one that will call `remove`."""
        with self._lock:
            if (log := self._cursors.pop(cursor, None)) is not None:
                self._cursors[successor] = log
        cursor.close()
        if log is None:  # It has just been let go.
            successor.close()

    def remove(self, cursor: Cursor, _: TurnLog) -> None:
        with self._lock:
            if (log := self._cursors.pop(cursor, None)) is not None:
                log.readers -= 1

    def all(self) -> list[Cursor]:
        with self._lock:
            return list(self._cursors)

    def release_followers(self) -> None:
        """Let go of those who follow another process's live turn and will reconnect."""
        self._release(lambda cursor, log: cursor.resumable and not (log.local or log.ended))

    def release_waiting(self) -> None:
        """Let go of those who hold a thread while they wait for a turn that has not ended."""
        self._release(lambda cursor, log: not (cursor.taken_over or (cursor.log or log).ended))

    def release_erased(self, logs: Collection[TurnLog]) -> None:
        """Let go of those who have yet to read some of these logs' content."""

        def has_content_to_read(cursor: Cursor, log: TurnLog) -> bool:
            own = cursor.log or log
            return log in logs and cursor.position < len(own.events) - log.cut_short

        self._release(has_content_to_read)

    def _release(self, is_chosen: Callable[[Cursor, TurnLog], bool]) -> None:
        logs = set()
        for cursor in self.all():
            log, opened_on = cursor.log, self._cursors.get(cursor)
            if log is not None and opened_on is not None and is_chosen(cursor, opened_on):
                cursor.close()
                logs.add(log)
        for log in logs:
            log.notify()
