"""A hub's turns in this process's memory."""

import logging
import threading
import time
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from essessey_sync.stores.turns import (
    ENDED,
    NEVER_CLAIMED,
    PRODUCER_LOST,
    VERDICT_POSITION,
    Batch,
    Chunk,
    Notices,
    Refusal,
    State,
    TurnRecord,
    TurnStore,
)

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Turn:
    record: TurnRecord
    holder: str
    ttl: float
    deadline: float  # Of the lease while it is live, and of its retention afterwards.
    ending: str = ""
    chunks: list[Chunk] = field(default_factory=list)


class MemoryTurns(TurnStore):
    """Past `max_bytes`, the turns that ended first are dropped early, each one whole."""

    shared = False
    linger = 0.25  # Readers have the producer's own log, so nobody waits for this one.

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._changed = threading.Condition()  # Its lock guards everything below.
        self._live: dict[str, _Turn] = {}
        self._ended: OrderedDict[str, _Turn] = OrderedDict()
        self._newest: dict[str, str] = {}
        self._cancels: set[str] = set()
        self._suspects: set[str] = set()
        self._bytes = 0
        self._interrupted = False
        self._warned = False

    @property
    def is_empty(self) -> bool:
        with self._changed:
            return not (self._live or self._ended)

    def create(self, turn: TurnRecord, holder: str, hold: float, ttl: float) -> TurnRecord | None:
        with self._changed:
            newest = self.newest(turn.stream_key)
            if newest is not None and not newest.ended:
                return None if newest.id == turn.id else newest
            self._live[turn.id] = _Turn(turn, holder, ttl, time.monotonic() + hold)
            self._newest[turn.stream_key] = turn.id
            return None

    def claim(self, turn_id: str, holder: str, hold: float) -> TurnRecord | None:
        with self._changed:
            turn = self._live.get(turn_id)
            if turn is None or turn.holder not in ("", holder):
                return None
            turn.holder = holder
            self._renew(turn, hold)
            return turn.record

    def lookup(self, turn_id: str) -> TurnRecord | None:
        with self._changed:
            turn = self._find(turn_id)
            if turn is None:
                return None
            overdue = turn_id in self._suspects or turn.deadline < time.monotonic()
            return turn.record._replace(
                ended=bool(turn.ending), overdue=overdue and not turn.ending
            )

    def newest(self, stream_key: str) -> TurnRecord | None:
        with self._changed:
            return self.lookup(self._newest.get(stream_key, ""))

    def write(self, batches: Sequence[Batch], hold: float) -> dict[str, Refusal]:
        with self._changed:
            outcomes = {batch.turn_id: self._write(batch, hold) for batch in batches}
            self._make_room()
            self._changed.notify_all()
        return {turn_id: refusal for turn_id, refusal in outcomes.items() if refusal is not None}

    def _write(self, batch: Batch, hold: float) -> Refusal | None:
        turn = self._find(batch.turn_id)
        if turn is None:
            return "missing"
        if turn.holder != batch.holder or turn.ending not in ("", ENDED):
            return "reaped"
        stored = turn.chunks[-1].stop if turn.chunks else 0
        if batch.renew and not turn.ending:
            self._renew(turn, hold)
        if turn.ending or stored != batch.start:
            return stored
        if batch.events:
            self._append(turn, Chunk(batch.stop, batch.events, ENDED if batch.final else ""))
        return None

    def read(self, positions: Mapping[str, int]) -> dict[str, list[Chunk]]:
        found = {}
        with self._changed:
            for turn_id, position in positions.items():
                turn = self._find(turn_id)
                if turn is not None and turn.chunks and turn.chunks[-1].stop > position:
                    first = bisect_right(turn.chunks, position, key=lambda chunk: chunk.stop)
                    found[turn_id] = turn.chunks[first:]
        return found

    def follow(self, positions: Mapping[str, int], timeout: float) -> dict[str, list[Chunk]]:
        with self._changed:
            self._changed.wait_for(lambda: self._interrupted or self.read(positions), timeout)
            self._interrupted = False
            return self.read(positions)

    def interrupt(self) -> None:
        with self._changed:
            self._interrupted = True
            self._changed.notify_all()

    def states(self, turn_ids: Collection[str]) -> dict[str, State]:
        return {turn.id: turn.state for turn in map(self.lookup, turn_ids) if turn is not None}

    def request_cancel(self, turn_id: str) -> None:
        with self._changed:
            if turn_id in self._live:
                self._cancels.add(turn_id)

    def notices(self) -> Notices:
        with self._changed:
            return Notices(list(self._cancels), list(self._suspects))

    def sweep(self, grace: float, *, reap: bool) -> list[TurnRecord]:
        now = time.monotonic()
        reaped = []
        with self._changed:
            for turn in [turn for turn in self._live.values() if turn.deadline < now]:
                if reap and turn.record.id in self._suspects:
                    verdict = PRODUCER_LOST if turn.holder else NEVER_CLAIMED
                    self._append(turn, Chunk(VERDICT_POSITION, b"", verdict))
                    reaped.append(turn.record._replace(ended=True))
                    self._changed.notify_all()
                else:
                    turn.deadline = now + grace
                    self._suspects.add(turn.record.id)
        return reaped

    def purge(self) -> bool:
        now = time.monotonic()
        with self._changed:
            while self._ended and next(iter(self._ended.values())).deadline <= now:
                self._drop_oldest()
        return False

    def _find(self, turn_id: str) -> _Turn | None:
        ended = self._ended.get(turn_id)
        if ended is not None and ended.deadline > time.monotonic():
            return ended
        return self._live.get(turn_id)

    def _renew(self, turn: _Turn, hold: float) -> None:
        turn.deadline = time.monotonic() + hold
        self._suspects.discard(turn.record.id)

    def _append(self, turn: _Turn, chunk: Chunk) -> None:
        turn.chunks.append(chunk)
        self._bytes += len(chunk.events)
        if chunk.ending:
            turn.ending, turn.deadline = chunk.ending, time.monotonic() + turn.ttl
            self._ended[turn.record.id] = self._live.pop(turn.record.id)
            self._cancels.discard(turn.record.id)
            self._suspects.discard(turn.record.id)

    def _make_room(self) -> None:
        while self._bytes > self._max_bytes and len(self._ended) > 1:
            self._drop_oldest()
            if not self._warned:
                self._warned = True
                logger.warning(
                    "The memory store is full, so finished turns are dropped before their ttl. "
                    "Raise its max_bytes, or use SQLite or Redis."
                )

    def _drop_oldest(self) -> None:
        turn_id, turn = self._ended.popitem(last=False)
        self._bytes -= sum(len(chunk.events) for chunk in turn.chunks)
        if self._newest.get(turn.record.stream_key) == turn_id:
            del self._newest[turn.record.stream_key]
