"""A hub's turns in a SQLite file. Times are the host's clock, which all its processes share."""

import json
import sqlite3
import time
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

from essessey_sync.stores.sqlite.database import Database, select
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

_POLL_SECONDS = 0.005
_QUIET_POLL_SECONDS = 0.015
_ROWS_PER_INSERT = 1000
_TURNS_PER_PURGE = 50  # Few enough that other writers do not wait long for the lock.

_IN_LIST = "IN (SELECT value FROM json_each(?))"
_RETAINED = "(turns.ending = '' OR deadline > ?)"


class SQLiteTurns(TurnStore):
    shared = True
    linger = 0.012

    def __init__(self, database: Database) -> None:
        self._database = database
        self._found_at = 0.0
        self._has_remains = True  # Of deleted turns. An earlier process may have left some.

    def create(self, turn: TurnRecord, holder: str, hold: float, ttl: float) -> TurnRecord | None:
        with self._database.transaction() as db:
            newest = _newest(db, "stream", turn.stream_key)
            if newest is not None and not newest.ended:
                return None if newest.id == turn.id else newest
            db.execute(
                "INSERT INTO turns (id, stream, header, holder, ttl, deadline) "
                "VALUES (?, ?, ?, ?, ?, ?)",
                (turn.id, turn.stream_key, turn.header, holder, ttl, time.time() + hold),
            )
            return None

    def claim(self, turn_id: str, holder: str, hold: float) -> TurnRecord | None:
        with self._database.transaction() as db:
            claimed = db.execute(
                "UPDATE turns SET holder = ?, deadline = ?, suspect = 0 "
                "WHERE id = ? AND ending = '' AND holder IN ('', ?)",
                (holder, time.time() + hold, turn_id, holder),
            ).rowcount
            return _newest(db, "id", turn_id) if claimed else None

    def lookup(self, turn_id: str) -> TurnRecord | None:
        with self._database.connection() as db:
            return _newest(db, "id", turn_id)

    def newest(self, stream_key: str) -> TurnRecord | None:
        with self._database.connection() as db:
            return _newest(db, "stream", stream_key)

    def write(self, batches: Sequence[Batch], hold: float) -> dict[str, Refusal]:
        refused: dict[str, Refusal] = {}
        renewed, chunks = [], []
        turn_ids = json.dumps([batch.turn_id for batch in batches])
        with self._database.transaction() as db:
            rows = select(
                db,
                "id, number, holder, ending, (SELECT max(stop) FROM chunks WHERE turn = number)",
                f"turns WHERE id {_IN_LIST}",
                turn_ids,
            )
            turns = {row[0]: row for row in rows}
            for turn_id, writer, start, stop, events, final, renew in batches:
                if turn_id not in turns:
                    refused[turn_id] = "missing"
                    continue
                _, number, holder, ending, stored = turns[turn_id]
                if holder != writer or ending not in ("", ENDED):
                    refused[turn_id] = "reaped"
                    continue
                if renew and not ending:
                    renewed.append(number)
                if ending or (stored or 0) != start:
                    refused[turn_id] = stored or 0
                elif events:
                    chunks.append((number, stop, events, ENDED if final else ""))
            _extend(db, renewed, hold, suspect=False)
            _append(db, chunks)
        return refused

    def read(self, positions: Mapping[str, int]) -> dict[str, list[Chunk]]:
        rows = self._database.query(
            "turns.id, stop, hex(events), chunks.ending",
            "json_each(?) AS wanted CROSS JOIN turns ON turns.id = wanted.key "
            f"CROSS JOIN chunks ON turn = number AND stop > wanted.value WHERE {_RETAINED}",
            json.dumps(positions),
            time.time(),
        )
        found: dict[str, list[Chunk]] = {}
        for turn_id, stop, events, ending in sorted(rows):
            found.setdefault(turn_id, []).append(Chunk(stop, bytes.fromhex(events), ending))
        return found

    def follow(self, positions: Mapping[str, int], timeout: float) -> dict[str, list[Chunk]]:
        # SQLite cannot wake another process, so this polls: less often when nothing is coming,
        # and when there are so many turns that a poll is costly.
        busy = time.monotonic() - self._found_at < 1
        time.sleep(max(_POLL_SECONDS if busy else _QUIET_POLL_SECONDS, len(positions) * 2e-5))
        found = self.read(positions)
        if found:
            self._found_at = time.monotonic()
        return found

    def states(self, turn_ids: Collection[str]) -> dict[str, State]:
        now = time.time()
        rows = self._database.query(
            "id, CASE WHEN ending != '' THEN 'ended' "
            "WHEN suspect OR deadline < ? THEN 'overdue' ELSE 'live' END",
            f"turns WHERE id {_IN_LIST} AND {_RETAINED}",
            now,
            json.dumps(list(turn_ids)),
            now,
        )
        return dict(rows)

    def request_cancel(self, turn_id: str) -> None:
        with self._database.transaction() as db:
            db.execute("UPDATE turns SET cancel = 1 WHERE id = ? AND ending = ''", (turn_id,))

    def notices(self) -> Notices:
        rows = self._database.query("id, cancel, suspect", "turns WHERE cancel + suspect > 0")
        return Notices(
            [turn_id for turn_id, cancel, _ in rows if cancel],
            [turn_id for turn_id, _, suspect in rows if suspect],
        )

    def sweep(self, grace: float, *, reap: bool) -> list[TurnRecord]:
        lapsed = "turns WHERE ending = '' AND deadline < ?"
        now = time.time()
        if not self._database.query("number", lapsed, now):
            return []
        spared, verdicts, reaped = [], [], []
        with self._database.transaction() as db:
            rows = select(db, "number, suspect, holder, header", lapsed, now)
            waited_for_lock = time.time() - now > grace  # As the holders will have, to renew.
            for number, suspect, holder, header in rows:
                if suspect and reap and not waited_for_lock:
                    verdict = PRODUCER_LOST if holder else NEVER_CLAIMED
                    verdicts.append((number, VERDICT_POSITION, b"", verdict))
                    reaped.append(TurnRecord.from_header(header, True, False))
                else:
                    spared.append(number)
            _extend(db, spared, grace, suspect=True)
            _append(db, verdicts)
        return reaped

    def purge(self) -> bool:
        expired = "(SELECT number FROM turns WHERE ending != '' AND deadline <= ? LIMIT ?)"
        rows = []
        if self._database.query("1", expired, time.time(), 1):
            with self._database.transaction() as db:
                rows = select(db, "number", expired, time.time(), _TURNS_PER_PURGE)
                numbers = (json.dumps([number for (number,) in rows]),)
                db.execute(f"DELETE FROM chunks WHERE turn {_IN_LIST}", numbers)
                db.execute(f"DELETE FROM turns WHERE number {_IN_LIST}", numbers)
            self._has_remains = True
            self._database.shrink()
        if len(rows) == _TURNS_PER_PURGE:
            return True
        if self._has_remains:
            self._has_remains = not self._database.empty_log()
        return False


def _newest(db: sqlite3.Connection, column: str, value: str) -> TurnRecord | None:
    now = time.time()
    rows = db.execute(
        "SELECT header, ending, suspect OR deadline < ? FROM turns "
        f"WHERE {column} = ? AND {_RETAINED} ORDER BY number DESC LIMIT 1",
        (now, value, now),
    ).fetchall()
    return TurnRecord.from_header(*rows[0]) if rows else None


def _extend(db: sqlite3.Connection, numbers: list[int], seconds: float, *, suspect: bool) -> None:
    if numbers:
        db.execute(
            f"UPDATE turns SET deadline = ?, suspect = ? WHERE number {_IN_LIST}",
            (time.time() + seconds, suspect, json.dumps(numbers)),
        )


def _append(db: sqlite3.Connection, chunks: list[tuple[int, int, bytes, str]]) -> None:
    for first in range(0, len(chunks), _ROWS_PER_INSERT):  # Not executemany: see `select`.
        rows = chunks[first : first + _ROWS_PER_INSERT]
        values = ", ".join(["(?, ?, ?, ?)"] * len(rows))
        db.execute(f"INSERT INTO chunks VALUES {values}", list(chain.from_iterable(rows)))
    db.executemany(
        "UPDATE turns SET ending = ?, deadline = ? + ttl, cancel = 0, suspect = 0 WHERE number = ?",
        [(ending, time.time(), number) for number, _, _, ending in chunks if ending],
    )
