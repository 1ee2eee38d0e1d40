"""The rules of `turns.py`, for every store that can run Python within an atomic step."""

import time
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Literal

from essessey_sync.stores.packing import MERGE_BYTES, merge_chunks, plain_size
from essessey_sync.stores.tables import ERASED, NOTICE_SECONDS, Progress, Row, Tables
from essessey_sync.stores.turns import (
    LOST_POSITION,
    NEVER_CLAIMED,
    PRODUCER_LOST,
    RECOVERING,
    Batch,
    Chunk,
    Debt,
    Duty,
    Notices,
    Refusal,
    Seal,
    State,
    TurnRecord,
    TurnStore,
)

_PAGE_BYTES = 2 * 1024 * 1024
_TURNS_PER_COMPACTION = 16
_ERASED_EXTRA_SECONDS = 3600.0
_USUAL_WAIT_SECONDS = 0.1  # To begin a step. Anything longer means that the store was locked.


class TableStore(TurnStore):
    """A subclass supplies the tables, and `follow`, `purge` and `close`."""

    @abstractmethod
    def _step(self, *, write: bool = False) -> AbstractContextManager[Tables]: ...

    def _check_room(self, size: int, *, new_turn: bool) -> None:
        """Raise `StoreUnavailable` if the store is too full to take so many bytes of events."""

    def create(
        self,
        turn: TurnRecord,
        holder: str,
        term: float,
        ttl: float,
        *,
        opening: Chunk | None = None,
        owner_limit: int | None = None,
        restoring: bool = False,
    ) -> TurnRecord | Literal["superseded", "over_limit"] | None:
        self._check_room(len(opening.events) if opening else 0, new_turn=not restoring)
        owner = turn.owner_key
        with self._step(write=True) as tables:
            tables.lock(owner, shared=owner_limit is None)
            tables.lock(turn.stream_key)
            if same := tables.rows([turn.id]).get(turn.id):
                if not same.has_expired(tables.now):
                    return "superseded" if same.ending == ERASED else None
                tables.delete([same])
            newest = tables.newest(turn.stream_key)
            in_the_way = _record(newest, tables.now)
            if turn.previous and not restoring and turn.previous != (in_the_way and in_the_way.id):
                return "superseded"
            if in_the_way and not in_the_way.ending:
                return in_the_way
            if owner_limit is not None and tables.count_live(owner) >= owner_limit:
                return "over_limit"
            now = tables.now
            if newest and newest.deadline > now + ttl:
                tables.update(newest, deadline=now + ttl)
            row = Row(turn.id, holder=holder, stream=turn.stream_key, owner=owner)
            row.header, row.recoverable = turn.header, int(turn.recoverable)
            row.created, row.leased, row.deadline = now, now, now + term
            row.ttl = row.keep = ttl
            tables.add(row)
            if opening and opening.stop:
                tables.append(tables.progress([turn.id])[turn.id], opening)
            return None

    def claim(
        self, turn_id: str, holder: str, term: float, *, recoverable: bool = False
    ) -> TurnRecord | None:
        with self._step(write=True) as tables:
            turn = tables.rows([turn_id]).get(turn_id)
            if turn is None or turn.ending or turn.holder not in ("", holder):
                return None
            tables.update(turn, holder=holder, recoverable=int(turn.recoverable or recoverable))
            _lease(tables, turn, term)
            return _record(turn, tables.now)

    def lookup(self, turn_id: str) -> TurnRecord | None:
        with self._step() as tables:
            return _record(tables.rows([turn_id]).get(turn_id), tables.now)

    def newest(self, stream_key: str) -> TurnRecord | None:
        with self._step() as tables:
            return _record(tables.newest(stream_key), tables.now)

    def owned(self, owner_key: str) -> list[TurnRecord]:
        with self._step() as tables:
            return _records(tables.owned(owner_key), tables.now)

    def recent(self, seconds: float) -> dict[str, str]:
        with self._step() as tables:
            return tables.recent(min(seconds, NOTICE_SECONDS))

    def states(self, turn_ids: Collection[str]) -> dict[str, State]:
        with self._step() as tables:
            turns, now = tables.progress(turn_ids).values(), tables.now
            return {turn.id: _state(turn, now) for turn in turns if not turn.has_expired(now)}

    def write(self, batches: Sequence[Batch], term: float) -> dict[str, Refusal]:
        if size := sum(len(batch.events) for batch in batches):
            self._check_room(size, new_turn=False)
        refusals = {}
        with self._step(write=True) as tables:
            turns = tables.progress([batch.turn_id for batch in batches])
            for batch in batches:
                if (refusal := _write(tables, turns.get(batch.turn_id), batch, term)) is not None:
                    refusals[batch.turn_id] = refusal
        return refusals

    def read(self, positions: Mapping[str, int]) -> dict[str, list[Chunk]]:
        with self._step() as tables:
            return tables.read(positions, _PAGE_BYTES)

    def request_cancel(self, turn_id: str) -> None:
        with self._step(write=True) as tables:
            turn = tables.rows([turn_id]).get(turn_id)
            if turn and turn.ending != ERASED:
                tables.update(turn, cancel=-1 if turn.ending else 1)

    def erase(self, owner_key: str, stream_key: str | None = None) -> list[TurnRecord]:
        with self._step(write=True) as tables:
            tables.lock(owner_key)
            turns = [turn for turn in tables.owned(owner_key) if stream_key in (None, turn.stream)]
            now = tables.now
            tables.delete(turns)
            for turn in turns:
                keep = NOTICE_SECONDS if turn.ending else turn.ttl + _ERASED_EXTRA_SECONDS
                tables.add(
                    Row(
                        turn.id,
                        ending=ERASED,
                        deadline=now + keep,
                        created=now,
                        packed=LOST_POSITION,
                    )
                )
            return _records(turns, now)

    def notices(self) -> Notices:
        with self._step() as tables:
            return tables.notices()

    def sweep(self, grace: float, *, reap: bool) -> int:
        with self._step() as tables:
            if not tables.lapsed():
                return 0
        reaped, began = 0, time.monotonic()
        with self._step(write=True) as tables:
            turns = tables.lapsed()
            if time.monotonic() - began > max(grace, _USUAL_WAIT_SECONDS):
                reap = False  # The holders have been kept from renewing for as long.
            for turn in turns:
                if turn.leased > tables.now:  # The clock has stepped back: start the lease over.
                    _lease(tables, turn, turn.deadline - turn.leased, suspect=turn.suspect)
                elif reap and turn.suspect:
                    _reap(tables, turn)
                    reaped += 1
                else:
                    _lease(tables, turn, grace, suspect=1)
        return reaped

    def take_debts(self, limits: Mapping[Duty, int], term: float) -> list[Debt]:
        with self._step() as tables:
            seen = {duty: tables.due(duty, limit) for duty, limit in limits.items() if limit > 0}
        if not (turn_ids := {turn_id for due in seen.values() for turn_id in due}):
            return []
        debts = []
        with self._step(write=True) as tables:
            turns = tables.rows(turn_ids)
            for duty in filter(seen.get, seen):
                for turn_id, attempts in tables.due(duty, limits[duty]).items():
                    if record := _record(turns.get(turn_id), tables.now):
                        tables.postpone(turns[turn_id], duty, term, taken=True)
                        debts.append(Debt(record, duty, attempts + 1))
        return debts

    def settle_debts(self, delays: Mapping[tuple[str, Duty], float | None]) -> None:
        with self._step(write=True) as tables:
            turns = tables.progress({turn_id for turn_id, _ in delays})
            for (turn_id, duty), delay in delays.items():
                if turn_id in turns and delay is None:
                    tables.forgive(turns[turn_id], duty)
                elif turn_id in turns and delay is not None:
                    tables.postpone(turns[turn_id], duty, delay)

    def compact(self) -> bool:
        with self._step() as tables:
            turns = tables.unpacked(_TURNS_PER_COMPACTION)
            waiting = {turn.id: (turn.created, turn.packed) for turn in turns}
        if not waiting:
            return False
        merged: dict[str, Chunk | None] = {}
        room = MERGE_BYTES
        for turn_id, (_, position) in waiting.items():
            with self._step() as tables:
                chunks = tables.read({turn_id: position}, MERGE_BYTES).get(turn_id)
            # Between the steps, so that no writer waits for the compression.
            chunk = merged[turn_id] = merge_chunks(chunks) if chunks and chunks[0].events else None
            room -= plain_size(chunk.events) if chunk else 0
            if room <= 0:
                break
        with self._step(write=True) as tables:
            for turn in tables.rows(merged).values():
                if (turn.created, turn.packed) == waiting[turn.id]:  # Or another process was first.
                    _repack(tables, turn, merged[turn.id])
        with self._step() as tables:
            return bool(tables.unpacked(1))


def _write(tables: Tables, turn: Progress | None, batch: Batch, term: float) -> Refusal | None:
    if turn is None or turn.has_expired(tables.now):
        return "missing"
    if turn.ending == ERASED:
        return "erased"
    if turn.ending:
        return None if turn.sealed and turn.holder == batch.holder else "reaped"
    if not turn.holder:
        tables.update(turn, holder=batch.holder)
    if turn.holder != batch.holder:
        return "reaped"
    if batch.renew:
        _lease(tables, turn, term)
    has_events = batch.stop > batch.start
    if turn.stored != batch.start or (has_events and turn.sealed):
        return turn.stored
    if has_events:
        tables.append(turn, Chunk(batch.stop, batch.events))
    if batch.seal and not turn.sealed:
        _seal(tables, turn, batch.seal)
    if batch.release and turn.sealed:
        _end(tables, turn, turn.sealed)
        if batch.paid:
            tables.forgive(turn, "on_end")
    return None


def _lease(tables: Tables, turn: Progress, seconds: float, *, suspect: int = 0) -> None:
    tables.update(turn, leased=tables.now, deadline=tables.now + seconds, suspect=suspect)


def _seal(tables: Tables, turn: Progress, seal: Seal) -> None:
    tables.append(turn, seal.last)
    tables.update(turn, sealed=seal.last.ending, keep=seal.keep, ended_at=repr(seal.ended_at))
    for duty, delay in seal.debts.items():
        tables.owe(turn, duty, delay)


def _reap(tables: Tables, turn: Row) -> None:
    ending = turn.sealed
    if not ending:
        lost = RECOVERING if turn.recoverable else PRODUCER_LOST
        ending = lost if turn.holder else NEVER_CLAIMED
        tables.append(turn, Chunk(LOST_POSITION, b"", ending))
        tables.update(turn, ended_at=repr(tables.unix_time))
        tables.owe(turn, "on_end", 0)
        tables.owe(turn, "on_lost", 0)
        if ending == RECOVERING:
            tables.owe(turn, "recover", 0)
    _end(tables, turn, ending)


def _end(tables: Tables, turn: Progress, ending: str) -> None:
    deadline, cancel = tables.now + turn.keep, -abs(turn.cancel)
    tables.update(turn, ending=ending, deadline=deadline, cancel=cancel, suspect=0)


def _repack(tables: Tables, turn: Row, merged: Chunk | None) -> None:
    if merged:
        tables.replace(turn, turn.packed, merged)
    tables.update(turn, packed=merged.stop if merged and not merged.ending else LOST_POSITION)


def _state(turn: Progress, now: float) -> State:
    if turn.ending:
        return "erased" if turn.ending == ERASED else "ended"
    return "overdue" if turn.suspect or turn.deadline < now else "live"


def _record(turn: Row | None, now: float) -> TurnRecord | None:
    if turn is None or turn.ending == ERASED or turn.has_expired(now):
        return None
    return TurnRecord.from_header(turn.header)._replace(
        recoverable=bool(turn.recoverable),
        ending=turn.ending,
        ended_at=float(turn.ended_at or 0) if turn.ending else 0.0,
        overdue=_state(turn, now) == "overdue",
        stopped=bool(turn.cancel),
    )


def _records(turns: list[Row], now: float) -> list[TurnRecord]:
    last_first = sorted(turns, key=lambda turn: turn.number, reverse=True)
    return [record for turn in last_first if (record := _record(turn, now))]
