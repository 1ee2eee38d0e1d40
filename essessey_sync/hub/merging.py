"""Every live turn of an owner, and each new one, merged into one log for a reader.

An event's id on a watch is its own, followed by `~` and a Unix time. The reader then has all of
every turn that ended before that time, so a reconnect repeats the later ones from their start.
"""

import random
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial

from essessey_sync.core.event import Event
from essessey_sync.errors import CannotResume
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.follower import Follower
from essessey_sync.hub.readers import Readers
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.message import wire
from essessey_sync.message.hiding import Hider
from essessey_sync.stores.turns import TurnRecord, TurnStore

_LIFETIME_SECONDS = 180.0, 300.0
_MAX_NEW_EVENTS = 200_000  # A watch holds its events until it closes, so a busy one closes early.
_OVERLAP_SECONDS = 2.0  # Between two looks for new turns, for a commit that was slow.
_MAX_BLIND_SECONDS = 50.0  # The store tells of new turns for only a minute.
_CLOCK_SECONDS = 10  # How far the hosts' clocks may differ.

_resume_time = re.compile(r".*~([0-9]{1,12})").fullmatch


def watch_id(at: float) -> str:
    """Return the id of a reader who has all of every turn that ended before that time."""
    return f"watch~{int(at)}"


@lru_cache(maxsize=8)  # Watches that open in the same second then share their first events.
def _ping(at: int, ended: tuple[str, ...] | None = None) -> Event:
    more = {} if ended is None else {"ended": ended}
    return Event(wire.PING, wire.payload(wire.PING, **more), watch_id(at))


@dataclass(slots=True)
class _Member:
    """A turn that has not ended."""

    started_at: float
    watcher: Callable[[], None]
    hider: Hider | None
    copied: int = 0


class Merger:
    """Copies its turns' events to `log` without what is hidden, on the threads that write them."""

    __slots__ = (
        "_hidden",
        "_lock",
        "_members",
        "_seen",
        "caught_up_with",
        "checked_at",
        "closes_at",
        "log",
        "stream_key",
    )

    def __init__(self, stream_key: str | None, since: float, hidden: frozenset[str]) -> None:
        self._hidden = hidden
        self.stream_key = stream_key
        self.log = TurnLog("watch")
        self.closes_at = time.monotonic() + random.uniform(*_LIFETIME_SECONDS)
        self.checked_at = since  # It has been given every turn that began before then.
        self.caught_up_with: int | None = None  # How many events its first turns already had.
        self._lock = threading.Lock()  # Guards the two below, and keeps the log in order.
        self._seen: dict[str, None] = {}  # An empty set would take three times the memory.
        self._members: dict[TurnLog, _Member] = {}

    def has(self, turn_id: str) -> bool:
        return turn_id in self._seen

    def pass_over(self, turn_id: str) -> None:
        self._seen[turn_id] = None

    def add(self, record: TurnRecord, log: TurnLog) -> None:
        with self._lock:
            if self.log.ended or record.id in self._seen:
                return
            self._seen[record.id] = None
            hider = Hider(self._hidden) if self._hidden else None
            self._members[log] = _Member(record.started_at, partial(self._copy, log), hider)
        self._copy(log)

    def ping(self) -> None:
        """Give the reader an id to come back with."""
        with self._lock:
            self.log.append(_ping(self._time()))

    def catch_up(self, checked_at: float, passed_over: list[TurnRecord]) -> None:
        """Name the ended turns that a reconnect may repeat, which are no news to this reader."""
        with self._lock:
            self.checked_at, self.caught_up_with = checked_at, len(self.log.events)
            at = self._time()
            ended = [each.id for each in passed_over if each.ended_at >= at - _MAX_BLIND_SECONDS]
            self.log.append(_ping(at, tuple(ended)))

    def close(self) -> None:
        self.ping()
        with self._lock:
            for log, member in self._members.items():
                log.unwatch(member.watcher)
            self._members.clear()
            self.log.extend([], final=True)

    def _copy(self, log: TurnLog) -> None:
        with self._lock:
            if (member := self._members.get(log)) is None:
                return
            log.watch(member.watcher)
            events, suffix = log.events[member.copied : len(log.events)], f"~{self._time()}"
            member.copied += len(events)
            if member.copied >= log.total:
                del self._members[log]
                log.unwatch(member.watcher)
            if member.hider is not None:
                events = member.hider.feed(events)
            unstored = f"{log.turn_id}.unstored"  # Every event must say whose it is.
            copies = [Event(e.event, e.data, (e.id or unstored) + suffix) for e in events]
            self.log.extend(copies, final=False)

    def _time(self) -> int:
        starts = (member.started_at for member in self._members.values())
        return int(min([self.checked_at, *starts]))


class Watches:
    """One look at the store serves all the watches of a process. The keeper's thread takes it."""

    def __init__(self, store: TurnStore, follower: Follower, readers: Readers) -> None:
        self._readers = readers
        self._store = store
        self._follower = follower
        self._lock = threading.Lock()  # Guards `_by_owner`.
        self._by_owner: dict[str, list[Merger]] = {}
        # The keeper's own:
        self._looked_at = time.monotonic()
        self._announced: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._by_owner)

    def open(
        self, owner_key: str, stream_key: str | None, after: str | None, hidden: frozenset[str]
    ) -> Cursor:
        began = time.time()
        resumed = _resume_time(after or "")
        since = int(resumed[1]) if resumed else began
        merger = Merger(stream_key, min(since, began), hidden)
        cursor = self._readers.open(merger.log, 0, limited=True)
        with self._lock:  # First, so that a turn which starts now is found one way or the other.
            if not self._by_owner:
                self._looked_at = time.monotonic()
            self._by_owner.setdefault(owner_key, []).append(merger)
        passed_over = []
        try:
            merger.ping()
            for record in reversed(self._store.owned(owner_key)):
                if not record.ending or record.ended_at >= since - _CLOCK_SECONDS * bool(resumed):
                    self._offer(record, [merger])
                    continue
                if stream_key in (None, record.stream_key):
                    passed_over.append(record)
                if record.started_at > began - _MAX_BLIND_SECONDS:
                    merger.pass_over(record.id)  # Or `look_for_new_turns` would offer it.
        except BaseException:
            cursor.close()
            raise
        merger.catch_up(began, passed_over)
        return cursor

    def look_for_new_turns(self) -> None:
        if not self._by_owner:
            return
        now = time.monotonic()
        if now - self._looked_at > _MAX_BLIND_SECONDS:
            self.close(lambda merger: True)
        recent = self._store.recent(now - self._looked_at + _OVERLAP_SECONDS)
        wanted = (id for id, owner in recent.items() if owner in self._by_owner)
        records = [self._store.lookup(id) for id in wanted if id not in self._announced]
        for record in sorted(filter(None, records), key=lambda record: record.started_at):
            with self._lock:
                mergers = list(self._by_owner.get(record.owner_key, ()))
            self._offer(record, mergers)
        self._looked_at, self._announced = now, set(recent)

    def close_finished(self) -> None:
        """Close those that nobody reads, and the old ones, whose view then checks permission."""
        now = time.monotonic()
        checked_at = time.time() - (now - self._looked_at) - _OVERLAP_SECONDS

        def is_finished(merger: Merger) -> bool:
            log = merger.log
            if log.ended or not log.readers:
                return True
            if merger.caught_up_with is None:
                return False
            merger.checked_at = max(merger.checked_at, checked_at)
            # A reconnect repeats the live turns, so closing for their length would never end.
            new_events = len(log.events) - merger.caught_up_with
            return now > merger.closes_at or new_events > _MAX_NEW_EVENTS

        self.close(is_finished)

    def close(self, is_chosen: Callable[[Merger], bool]) -> list[TurnLog]:
        """Close some watches, and return their logs."""
        with self._lock:
            chosen = {m: o for o, ms in self._by_owner.items() for m in ms if is_chosen(m)}
            for owner in set(chosen.values()):
                self._by_owner[owner] = [m for m in self._by_owner[owner] if m not in chosen]
                if not self._by_owner[owner]:
                    del self._by_owner[owner]
        for merger in chosen:
            merger.close()
        return [merger.log for merger in chosen]

    def _offer(self, record: TurnRecord, mergers: list[Merger]) -> None:
        for merger in mergers:
            if merger.stream_key in (None, record.stream_key) and not merger.has(record.id):
                with suppress(CannotResume):  # It has just expired, or was erased.
                    merger.add(record, self._follower.open(record.id))
