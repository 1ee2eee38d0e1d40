"""The views of one process, and their readers."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary, WeakValueDictionary

from essessey_sync.core.protocols import Encoder
from essessey_sync.dialects.translation import Form
from essessey_sync.errors import CannotResume, Unavailable
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.readers import Readers
from essessey_sync.hub.settings import Settings
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.hub.view import Start, View
from essessey_sync.message.publisher import Context

NextLog = Callable[[str], TurnLog | None]
"""Returns the part that recovers a turn, or None if none will. Until then it raises."""

_PLAIN = Form()


class Views:
    """Trades a cursor for one on a view. A view lasts as long as it has readers."""

    def __init__(self, readers: Readers, settings: Settings) -> None:
        self._readers = readers
        self._settings = settings
        # Guards the two below and each view's `readers`. A finalizer may close a cursor under it.
        self._lock = threading.RLock()
        self._shared: WeakValueDictionary[Hashable, View] = WeakValueDictionary()
        self._joining: WeakKeyDictionary[View, NextLog] = WeakKeyDictionary()
        self._waiting_since: dict[str, float] = {}  # The keeper's own, by the lost turn's id.

    @property
    def may_wait_for_parts(self) -> bool:
        return bool(self._joining)

    def of_turn(self, cursor: Cursor, form: Form, context: Context, next_log: NextLog) -> Cursor:
        """The new cursor goes on from where `cursor` is."""
        if form == _PLAIN or (source := cursor.log) is None:
            return cursor
        with cursor:
            view = self._join_shared(source, form, context)
            try:
                if (start := view.start_after(cursor.position)) is None:
                    ahead = View(source, form, context, had=cursor.position)
                    self._leave(view)
                    view, start = ahead, Start((), 0)
                    view.catch_up()
            except BaseException:
                self._leave(view)
                raise
            if not form.resumes:
                with self._lock:
                    self._joining[view] = next_log
            return self._trade(cursor, view, start)

    def of_watch(self, cursor: Cursor, form: Form, context: Context) -> Cursor:
        if form == _PLAIN or (source := cursor.log) is None:
            return cursor
        with cursor:
            view = View(source, form, context, is_watch=True)
            view.catch_up()
            return self._trade(cursor, view, Start((), 0))

    def look_for_next_parts(self) -> None:
        now, earlier = time.monotonic(), self._waiting_since
        self._waiting_since = {}
        for view, lost, next_log in self._waiting():
            since = self._waiting_since[lost.turn_id] = earlier.get(lost.turn_id, now)
            part = None
            try:
                with suppress(CannotResume):  # It has just been erased.
                    part = next_log(lost.turn_id)
            except Unavailable:
                if now - since < self._settings.outage_limit:
                    continue
            view.go_on_with(part)

    def stop_waiting(self) -> None:
        for view, _, _ in self._waiting():
            view.go_on_with(None)

    def _waiting(self) -> list[tuple[View, TurnLog, NextLog]]:
        with self._lock:
            views = list(self._joining.items())
        return [(view, lost, find) for view, find in views if (lost := view.lost_part)]

    def _join_shared(self, source: TurnLog, form: Form, context: Context) -> View:
        made = View(source, form, context)  # Outside the lock, because it runs the dialect's code.
        with self._lock:
            view = self._shared.get((source, form))
            if view is not None and view.readers and not view.has_failed:
                view.readers += 1
                return view
            self._shared[source, form] = made
            return made

    def _trade(self, cursor: Cursor, view: View, start: Start) -> Cursor:
        successor = _ViewCursor(view.log, start, self._settings, partial(self._on_close, view))
        successor.resumable = cursor.resumable
        self._readers.replace(cursor, successor)
        return successor

    def _on_close(self, view: View, cursor: Cursor, log: TurnLog) -> None:
        self._readers.remove(cursor, log)
        self._leave(view)

    def _leave(self, view: View) -> None:
        with self._lock:
            view.readers -= 1
            if view.readers:
                return
            self._joining.pop(view, None)
        view.close()


class _ViewCursor(Cursor):
    """Sends the reader's own past first, and meanwhile stays at the log's start, as one behind."""

    __slots__ = ("_past", "_then")

    def __init__(
        self,
        log: TurnLog,
        start: Start,
        settings: Settings,
        on_close: Callable[[Cursor, TurnLog], None],
    ) -> None:
        super().__init__(log, 0 if start.past else start.position, settings, on_close)
        self._past = deque(start.past) if start.past else None
        self._then = start.position

    def take_ready(self, encode: Encoder, max_bytes: int) -> bytes:
        past, log = self._past, self.log
        if past is None or log is None:
            return super().take_ready(encode, max_bytes)
        data = bytearray()
        while past and len(data) < max_bytes:
            data += encode(past.popleft())
        if not past:
            self._past, self.position = None, self._then
            if self.position == log.total:
                self.close()
        return bytes(data)
