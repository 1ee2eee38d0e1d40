"""The logs that this process holds, and the thread that copies remote turns into them."""

import logging
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from weakref import WeakValueDictionary

from essessey_sync.core.event import Event
from essessey_sync.core.threads import start_thread
from essessey_sync.errors import CannotResume, StoreUnavailable
from essessey_sync.hub import failures
from essessey_sync.hub.health import Health
from essessey_sync.hub.settings import Settings
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.message.parsed import ErrorInfo
from essessey_sync.stores.turns import (
    LOST_POSITION,
    Chunk,
    State,
    TurnRecord,
    TurnStore,
    unpack_events,
)

logger = logging.getLogger(__name__)

_MAX_WAIT_SECONDS = 0.5
_KEPT_SECONDS, _MAX_KEPT = 5.0, 64
_LAST_PAGE_BYTES = 64 * 1024  # After a smaller read, a load has caught up with a live turn.


class Follower:
    """Gives all the readers of a turn one log, which lives as long as someone refers to it.

    The first reader of a live remote turn starts the follower thread, which reads every such turn
    in one request to the store, and ends when there are none. It runs no user code.
    """

    def __init__(self, store: TurnStore, settings: Settings, health: Health) -> None:
        self._store = store
        self._settings = settings
        self._health = health
        self._lock = threading.Lock()  # Guards everything below, and a log's `local`.
        self._logs: WeakValueDictionary[str, TurnLog] = WeakValueDictionary()
        self._followed: WeakValueDictionary[str, TurnLog] = WeakValueDictionary()
        self._following = False
        self._copying: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._looked_at: dict[str, tuple[TurnLog, float]] = {}  # The oldest look comes first.

    def adopt(self, turn_id: str, opening: Sequence[Event]) -> TurnLog:
        """Return the log for a turn just claimed. Readers who were waiting for it keep it."""
        with self._copying_lock(turn_id):
            with self._lock:
                log = self._logs.setdefault(turn_id, TurnLog(turn_id))
                log.local = True
                self._followed.pop(turn_id, None)
            log.extend(opening[len(log.events) :], final=False)
        return log

    def forget(self, log: TurnLog) -> None:
        """Make later readers of a local turn ask the store."""
        with self._lock:
            if self._logs.get(log.turn_id) is log:
                del self._logs[log.turn_id]

    @property
    def holds_logs(self) -> bool:
        return bool(self._logs)

    def erase(self, turn_ids: Collection[str]) -> list[TurnLog]:
        """Forget these turns. Returns their logs, having ended those that are not written here."""
        with self._lock:
            logs = [log for id in turn_ids if (log := self._logs.pop(id, None)) is not None]
            for turn_id in turn_ids:
                self._followed.pop(turn_id, None)
                self._looked_at.pop(turn_id, None)
        for log in logs:
            if not log.local:
                log.cut(failures.unstored_event(log.turn_id, failures.ERASED))
        return logs

    def look_at(self, record: TurnRecord) -> TurnLog:
        """Return a log that has all that the store has, and keep it a while for the next look."""
        log = self._logs.get(record.id)
        if log is None:
            log = self.open(record.id)
        elif not (log.local or log.ended):
            with suppress(StoreUnavailable):
                self._deliver(self._store.read({record.id: len(log.events)}))
        if record.ending and not log.ended:  # It lags, and the caller counts on the whole turn.
            return self.load(record.id)
        with self._lock:
            self._looked_at.pop(record.id, None)
            self._looked_at[record.id] = log, time.monotonic() + _KEPT_SECONDS
        self.let_go_of_old_looks()
        return log

    def let_go_of_old_looks(self) -> None:
        with self._lock:
            for turn_id, (_, until) in list(self._looked_at.items()):
                if until > time.monotonic() and len(self._looked_at) <= _MAX_KEPT:
                    break
                del self._looked_at[turn_id]

    def open(self, turn_id: str) -> TurnLog:
        if (log := self._logs.get(turn_id)) is not None:
            return log
        with self._copying_lock(turn_id):
            if (log := self._logs.get(turn_id)) is not None:
                return log
            loaded = self.load(turn_id)
            with self._lock:
                if (log := self._logs.get(turn_id)) is not None:  # It was claimed meanwhile.
                    return log
                was_following = self._following
                if not (loaded.ended or was_following):
                    start_thread("follower", self._follow)  # First, because this can fail.
                    self._following = True
                log = self._logs[turn_id] = loaded
                if log.ended:
                    return log
                self._followed[turn_id] = log
        if was_following:
            with suppress(StoreUnavailable):  # The follower will find the turn by itself.
                self._store.interrupt()
        return log

    def _copying_lock(self, turn_id: str) -> threading.Lock:
        """Lets one thread at a time copy a turn. Readers that come together share one load."""
        with self._lock:
            return self._copying.setdefault(turn_id, threading.Lock())

    def load(self, turn_id: str) -> TurnLog:
        """Return what the store has now, as a log that is not shared and does not grow."""
        log = TurnLog(turn_id)
        state = self._store.states([turn_id]).get(turn_id)
        is_intact = state not in (None, "erased")
        while is_intact and not log.ended:
            chunks = self._store.read({turn_id: len(log.events)}).get(turn_id, [])
            is_intact = _copy(chunks, log)
            if not chunks or (state != "ended" and _size(chunks) < _LAST_PAGE_BYTES):
                break
        if not is_intact or (state == "ended" and not log.ended):
            raise CannotResume("The turn is no longer retained.")
        return log

    def _follow(self) -> None:
        wait = min(_MAX_WAIT_SECONDS, self._settings.sweep_interval)
        next_audit = time.monotonic() + wait
        stalls = _Stalls(self._settings)
        while positions := self._positions():
            audit = time.monotonic() >= next_audit
            try:
                self._deliver(self._store.follow(positions, wait))
                states = self._store.states(positions) if audit else {}
            except Exception as error:
                self._health.failed(error)
                states = dict.fromkeys(positions, "overdue")
                time.sleep(wait / 4)
            if audit:
                next_audit = time.monotonic() + wait
                for turn_id, cause in stalls.hopeless(positions, states).items():
                    self._give_up(turn_id, cause)

    def _positions(self) -> dict[str, int]:
        with self._lock:
            positions = {turn_id: len(log.events) for turn_id, log in self._followed.items()}
            self._following = bool(positions)
            return positions

    def _deliver(self, found: dict[str, list[Chunk]]) -> None:
        for turn_id, chunks in found.items():
            # A turn that is claimed here leaves `_followed` before its first write.
            if (log := self._followed.get(turn_id)) is not None:
                with self._copying_lock(turn_id):
                    is_intact = _copy(chunks, log)
                if not is_intact:
                    self._give_up(turn_id, failures.STORE_LOST_TURN)
                elif log.ended:
                    with self._lock:
                        self._followed.pop(turn_id, None)

    def _give_up(self, turn_id: str, error: ErrorInfo) -> None:
        with self._lock:
            log = self._followed.pop(turn_id, None)
            if log is None:
                return
            del self._logs[turn_id]
        logger.error("Gave up following turn %s: %s", turn_id, error.message)
        log.cut(failures.unstored_event(turn_id, error))


class _Stalls:
    """Finds the turns that will get no more chunks, since nothing would wake their readers."""

    def __init__(self, settings: Settings) -> None:
        self._patience = {
            # Its lease has lapsed and nobody has reaped it, or the store does not answer.
            failures.STORE_UNAVAILABLE: settings.outage_limit,
            # A live producer would have written it again at its next renewal.
            failures.STORE_LOST_TURN: settings.lease_term,
        }
        self._since: dict[tuple[str, int, ErrorInfo], float] = {}

    def hopeless(self, positions: dict[str, int], states: dict[str, State]) -> dict[str, ErrorInfo]:
        """Return the turns that have not grown, for the same cause, for too long."""
        now = time.monotonic()
        earlier, self._since = self._since, {}
        hopeless = {}
        for turn_id, position in positions.items():
            if (state := states.get(turn_id)) != "live":
                cause = (
                    failures.STORE_UNAVAILABLE if state == "overdue" else failures.STORE_LOST_TURN
                )
                stall = turn_id, position, cause
                self._since[stall] = since = earlier.get(stall, now)
                if now - since > self._patience[cause]:
                    hopeless[turn_id] = cause
        return hopeless


def _size(chunks: list[Chunk]) -> int:
    return sum(len(chunk.events) for chunk in chunks)


def _copy(chunks: list[Chunk], log: TurnLog) -> bool:
    """Add what `log` lacks of the chunks. Returns False, and adds nothing, at a hole."""
    events: list[Event] = []
    length = len(log.events)
    for chunk in chunks:
        if chunk.stop != LOST_POSITION:
            unpacked = unpack_events(chunk.events)
            lacking = chunk.stop - length - len(events)
            if lacking > len(unpacked):
                return False
            events += unpacked[len(unpacked) - max(0, lacking) :]
    ending = chunks[-1].ending if chunks else ""
    reaped = bool(chunks) and chunks[-1].stop == LOST_POSITION
    if reaped:
        events.append(failures.reaped_event(log.turn_id, ending))
    log.extend(events, final=bool(ending), cut_short=reaped)
    return True
