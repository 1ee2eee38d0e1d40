"""The logs that this process holds, and the thread that copies remote turns into them."""

import logging
import threading
import time
import weakref
from contextlib import suppress

from essessey_sync.core.event import Event
from essessey_sync.errors import CannotResume, StoreUnavailable
from essessey_sync.hub import verdicts
from essessey_sync.hub.health import Health
from essessey_sync.hub.log import TurnLog
from essessey_sync.hub.run import start_thread
from essessey_sync.hub.settings import Settings
from essessey_sync.stores.turns import VERDICT_POSITION, Chunk, TurnStore, unpack_events
from essessey_sync.turn.parsed import ErrorInfo

logger = logging.getLogger(__name__)

_MAX_WAIT_SECONDS = 0.5
_LOADERS = 16


class Logs:
    """Gives all the readers of a turn one log, which lives as long as someone refers to it.

    The first reader of a live remote turn starts the follower thread, which reads every such turn
    in one request to the store, and ends when there are none. It runs no user code.
    """

    def __init__(self, store: TurnStore, settings: Settings, health: Health) -> None:
        self._store = store
        self._settings = settings
        self._health = health
        self._lock = threading.Lock()  # Guards the three below, and a log's `local`.
        self._logs: weakref.WeakValueDictionary[str, TurnLog] = weakref.WeakValueDictionary()
        self._followed: weakref.WeakValueDictionary[str, TurnLog] = weakref.WeakValueDictionary()
        self._following = False
        # Readers that arrive together wait for the first one's load.
        self._loaders = [threading.Lock() for _ in range(_LOADERS)]
        # The follower's own, by turn id.
        self._grew_at: dict[str, float] = {}
        self._doubted_at: dict[str, float] = {}

    def adopt(self, turn_id: str) -> TurnLog:
        """Return the log for a turn just claimed. Readers who were waiting for it keep it."""
        with self._lock:
            log = self._logs.setdefault(turn_id, TurnLog(turn_id))
            log.local = True
            self._followed.pop(turn_id, None)
            return log

    def forget(self, log: TurnLog) -> None:
        """Make later readers ask the store."""
        with self._lock:
            for logs in (self._logs, self._followed):
                if logs.get(log.turn_id) is log:
                    del logs[log.turn_id]

    def open(self, turn_id: str) -> TurnLog:
        if (log := self._logs.get(turn_id)) is not None:
            return log
        with self._loaders[hash(turn_id) % _LOADERS]:
            if (log := self._logs.get(turn_id)) is not None:
                return log
            loaded = self._load(turn_id)
            with self._lock:
                log = self._logs.setdefault(turn_id, loaded)
                if log is not loaded or log.ended:
                    return log
                self._followed[turn_id] = log
                if not self._following:
                    start_thread("follower", self._follow)
                    self._following = True
                    return log
        with suppress(StoreUnavailable):  # The follower will find the turn by itself.
            self._store.interrupt()
        return log

    def _load(self, turn_id: str) -> TurnLog:
        log = TurnLog(turn_id)
        ended = self._store.have_ended([turn_id]).get(turn_id)
        if ended is not None:
            whole = _copy(self._store.read({turn_id: 0}).get(turn_id, []), log)
            if whole and (log.ended or not ended):
                return log
        raise CannotResume("The turn is no longer retained.")

    def _follow(self) -> None:
        wait = min(_MAX_WAIT_SECONDS, self._settings.tick)
        next_audit = time.monotonic() + wait
        while positions := self._positions():
            audit = time.monotonic() >= next_audit
            try:
                self._deliver(self._store.follow(positions, wait))
                if audit:
                    self._audit(self._store.have_ended(positions), positions)
                self._health.worked("read")
            except Exception as error:
                self._health.failed("read", error)
                time.sleep(wait / 4)
            if audit:
                next_audit = time.monotonic() + wait
                self._give_up_after_outage(positions)
        self._health.worked("read")

    def _positions(self) -> dict[str, int]:
        with self._lock:
            positions = {turn_id: len(log.events) for turn_id, log in self._followed.items()}
            self._following = bool(positions)
            return positions

    def _deliver(self, found: dict[str, list[Chunk]]) -> None:
        for turn_id, chunks in found.items():
            # A turn that is claimed here leaves `_followed` before its first write.
            if (log := self._followed.get(turn_id)) is not None:
                self._grew_at[turn_id] = time.monotonic()
                if not _copy(chunks, log):
                    self._give_up(log, verdicts.STORE_LOST_TURN)
                elif log.ended:
                    with self._lock:
                        self._followed.pop(turn_id, None)

    def _audit(self, have_ended: dict[str, bool], asked: dict[str, int]) -> None:
        """Give up on turns that will get no more chunks. Deleting a key wakes no reader."""
        now = time.monotonic()
        doubted = [turn_id for turn_id in asked if have_ended.get(turn_id, True)]
        self._doubted_at = {turn_id: self._doubted_at.get(turn_id, now) for turn_id in doubted}
        for turn_id, since in self._doubted_at.items():
            # A live producer writes its turn again at its next renewal.
            if now - since > self._settings.hold / 2 and (log := self._followed.get(turn_id)):
                self._give_up(log, verdicts.STORE_LOST_TURN)

    def _give_up_after_outage(self, asked: dict[str, int]) -> None:
        now, limit = time.monotonic(), self._settings.outage_limit
        self._grew_at = {turn_id: self._grew_at.get(turn_id, now) for turn_id in asked}
        if max(map(self._health.failing_for, ("read", "sweep"))) > limit:
            for turn_id, grew_at in self._grew_at.items():
                if now - grew_at > limit and (log := self._followed.get(turn_id)):
                    self._give_up(log, verdicts.STORE_UNAVAILABLE)

    def _give_up(self, log: TurnLog, error: ErrorInfo) -> None:
        logger.error("Gave up following turn %s: %s", log.turn_id, error.message)
        self.forget(log)
        if not log.local:
            log.cut(verdicts.unrecorded(error))


def _copy(chunks: list[Chunk], log: TurnLog) -> bool:
    """Add what `log` lacks of the chunks. Returns False, and adds nothing, at a hole."""
    events: list[Event] = []
    length = len(log.events)
    for chunk in chunks:
        if chunk.stop != VERDICT_POSITION:
            unpacked = unpack_events(chunk.events)
            lacking = chunk.stop - length - len(events)
            if lacking > len(unpacked):
                return False
            events += unpacked[len(unpacked) - lacking :]
    ending = chunks[-1].ending if chunks else ""
    reaped = bool(chunks) and chunks[-1].stop == VERDICT_POSITION
    if reaped:
        events.append(verdicts.recorded(log.turn_id, ending))
    log.extend(events, final=bool(ending), cut_short=reaped)
    return True
