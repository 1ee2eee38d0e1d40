"""A hub's turns in dictionaries. The store's lock guards all of it."""

import heapq
import logging
import time
from bisect import bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, count, islice, takewhile
from operator import attrgetter
from typing import get_args

from essessey_sync.stores.packing import plain_size
from essessey_sync.stores.tables import ERASED, NOTICE_SECONDS, Progress, Row, Tables
from essessey_sync.stores.turns import LOST_POSITION, Chunk, Duty, Notices

logger = logging.getLogger(__name__)

_MAX_PLAIN_EVENTS = 256  # Of a live turn. Here they take the room of the process that serves it.

_stop = attrgetter("stop")


class MemoryTables(Tables):
    def __init__(self) -> None:
        self.now = time.monotonic()
        self.turns: dict[str, Row] = {}  # The last created comes last.
        self._numbers = count(1)
        self._logs: dict[str, list[Chunk]] = {}
        self._bytes = 0
        self._warned = False
        # By duty and turn id: when it falls due, and how often it has been taken.
        self._debts: dict[Duty, dict[str, tuple[float, int]]] = {d: {} for d in get_args(Duty)}
        # Indexes, which spare a look at every turn:
        self._newest: dict[str, Row] = {}
        self._owned: defaultdict[str, dict[str, Row]] = defaultdict(dict)
        self._live: dict[str, Row] = {}
        self._flagged: dict[str, Row] = {}
        self._erased: dict[str, Row] = {}
        self._ended: OrderedDict[str, Row] = OrderedDict()
        self._unpacked: OrderedDict[str, Row] = OrderedDict()

    @property
    def unix_time(self) -> float:
        return time.time()

    def rows(self, turn_ids: Collection[str]) -> Mapping[str, Row]:
        return {turn_id: self.turns[turn_id] for turn_id in turn_ids if turn_id in self.turns}

    progress = rows

    def newest(self, stream_key: str) -> Row | None:
        return self._newest.get(stream_key)

    def owned(self, owner_key: str) -> list[Row]:
        return list(self._owned.get(owner_key, {}).values())

    def count_live(self, owner_key: str) -> int:
        return sum(not turn.ending for turn in self.owned(owner_key))

    def recent(self, seconds: float) -> dict[str, str]:
        turns = self._since(self.turns, seconds)
        return {turn.id: turn.owner for turn in turns if turn.owner and self._is_kept(turn)}

    def notices(self) -> Notices:
        return Notices(
            [turn.id for turn in self._flagged.values() if turn.cancel > 0],
            [turn.id for turn in self._flagged.values() if turn.suspect],
            [turn.id for turn in self._since(self._erased, NOTICE_SECONDS)],
        )

    def lapsed(self) -> list[Row]:
        return [turn for turn in self._live.values() if turn.deadline < self.now]

    def unpacked(self, limit: int) -> list[Row]:
        long = (t for t in self._live.values() if t.stored - t.packed > _MAX_PLAIN_EVENTS)
        return list(islice(chain(filter(self._is_kept, self._unpacked.values()), long), limit))

    def add(self, turn: Row) -> None:
        turn.number = next(self._numbers)
        self.turns[turn.id], self._logs[turn.id] = turn, []
        if turn.ending == ERASED:
            self._erased[turn.id] = turn
        else:
            self._live[turn.id] = self._newest[turn.stream] = turn
            self._owned[turn.owner][turn.id] = turn

    def update(self, turn: Progress, **changes: object) -> None:
        row = self.turns[turn.id]
        for name, value in changes.items():
            setattr(row, name, value)
        if row.ending and row.id in self._live:
            self._ended[row.id] = self._unpacked[row.id] = self._live.pop(row.id)
        if row.packed == LOST_POSITION:
            self._unpacked.pop(row.id, None)
        if row.cancel > 0 or row.suspect:
            self._flagged[row.id] = row
        else:
            self._flagged.pop(row.id, None)

    def delete(self, turns: Collection[Row]) -> None:
        indexes = self._live, self._flagged, self._erased, self._ended, self._unpacked
        for turn in turns:
            self._bytes -= _size(self._logs.pop(turn.id))
            index: dict[str, Row]
            for index in (self.turns, self._owned[turn.owner], *indexes):
                index.pop(turn.id, None)
            for duty in self._debts:
                self.forgive(turn, duty)
            if not self._owned[turn.owner]:
                del self._owned[turn.owner]
            if self._newest.get(turn.stream) is turn:
                del self._newest[turn.stream]

    def make_room(self, max_bytes: int) -> None:
        """Drop the turns that ended first, each one whole, until the rest fit."""
        while self._bytes > max_bytes and len(self._ended) > 1:
            self.delete([next(iter(self._ended.values()))])
            if not self._warned:
                self._warned = True
                logger.warning(
                    "The memory store is full, so finished turns are dropped before their ttl. "
                    "Raise its max_bytes, or use another store."
                )

    def append(self, turn: Progress, chunk: Chunk) -> None:
        self._logs[turn.id].append(chunk)
        self._bytes += len(chunk.events)
        if not chunk.ending:
            turn.stored = chunk.stop

    def read(self, positions: Mapping[str, int], limit: int) -> dict[str, list[Chunk]]:
        turns = filter(self._is_kept, self.rows(positions).values())
        found: dict[str, list[Chunk]] = {}
        for _, turn_id, chunk in heapq.merge(*(self._after(t, positions[t.id]) for t in turns)):
            found.setdefault(turn_id, []).append(chunk)
            limit -= plain_size(chunk.events)
            if limit <= 0:
                break
        return found

    def replace(self, turn: Row, position: int, chunk: Chunk) -> None:
        log = self._logs[turn.id]
        old = slice(*(bisect_right(log, stop, key=_stop) for stop in (position, chunk.stop)))
        self._bytes += len(chunk.events) - _size(log[old])
        log[old] = [chunk]

    def due(self, duty: Duty, limit: int) -> dict[str, int]:
        due = sorted(
            (at, turn_id, attempts)
            for turn_id, (at, attempts) in self._debts[duty].items()
            if at <= self.now and turn_id in self._ended and self._is_kept(self.turns[turn_id])
        )
        return {turn_id: attempts for _, turn_id, attempts in due[:limit]}

    def owe(self, turn: Progress, duty: Duty, delay: float) -> None:
        self._debts[duty][turn.id] = self.now + delay, 0

    def postpone(self, turn: Progress, duty: Duty, delay: float, *, taken: bool = False) -> None:
        if debt := self._debts[duty].get(turn.id):
            self._debts[duty][turn.id] = self.now + delay, debt[1] + taken

    def forgive(self, turn: Progress, duty: Duty) -> None:
        self._debts[duty].pop(turn.id, None)

    def _is_kept(self, turn: Row) -> bool:
        return not turn.has_expired(self.now)

    def _since(self, turns: dict[str, Row], seconds: float) -> Iterator[Row]:
        return takewhile(lambda turn: turn.created > self.now - seconds, reversed(turns.values()))

    def _after(self, turn: Row, position: int) -> Iterator[tuple[int, str, Chunk]]:
        """Yield the chunks that a reader may have, each after its distance from `position`."""
        log = self._logs[turn.id]
        for index in range(bisect_right(log, position, key=_stop), len(log)):
            if turn.ending or not log[index].ending:
                yield log[index].stop - position, turn.id, log[index]


def _size(chunks: list[Chunk]) -> int:
    return sum(len(chunk.events) for chunk in chunks)
