"""A hub's turns in SQL tables. Every statement goes by an index."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any

from essessey_sync.stores.packing import plain_size
from essessey_sync.stores.sql.session import Session, among, json_list, storable
from essessey_sync.stores.tables import ERASED, NOTICE_SECONDS, Progress, Row, Tables
from essessey_sync.stores.turns import LOST_POSITION, Chunk, Duty, Notices

_CHUNKS_PER_PAGE = 4096  # Of one turn.
_TURNS_PER_PURGE = 200
# SQLite needs this much free disk for a step of the purge, and holds its lock meanwhile.
_BYTES_PER_PURGE = 512 * 1024

_STORED = "coalesce((SELECT max(stop) FROM {chunks} WHERE turn = number AND ending = ''), 0)"
_PROGRESS = ", ".join(Progress.__struct_fields__).replace("stored", _STORED)
_ROW = ", ".join(Row.__struct_fields__).replace("stored", "0")  # Only a write needs the count.
_GIVEN = [name for name in Row.__struct_fields__ if name not in ("number", "stored")]
_IS_KEPT = "(t.ending = '' OR t.deadline > :now)"
_BY_ID, _BY_NUMBER, _OF_TURNS = among("id", "ids"), among("number", "ns"), among("turn", "ns")

# Only the sizes go through the window, so that no chunk is loaded unless it is in the page.
_PAGE = f"""(
    SELECT t.id, c.turn, c.stop, length(c.events) + c.saved AS size,
        sum(length(c.events) + c.saved) OVER (ORDER BY c.stop - {{position}}, c.turn) AS total
    FROM {{each}}(:positions) AS wanted CROSS JOIN {{turns}} AS t CROSS JOIN {{chunks}} AS c
    WHERE t.id = wanted.key AND {_IS_KEPT} AND c.turn = t.number
        AND (c.ending = '' OR t.ending != '') AND c.stop > {{position}} AND c.stop <= coalesce((
            SELECT stop FROM {{chunks}} WHERE turn = t.number AND stop > {{position}}
            ORDER BY stop LIMIT 1 OFFSET {_CHUNKS_PER_PAGE}
        ), {LOST_POSITION})
) AS page CROSS JOIN {{chunks}} AS c
WHERE total - size < :limit AND c.turn = page.turn AND c.stop = page.stop"""

# A large chunk is fetched by itself, since hex within JSON takes many times its size in memory.
_PAGE_COLUMNS = (
    "id, c.stop, ending, CASE WHEN length(events) < 131072 THEN {hex_events} END, c.turn, size"
)
_LARGE = (
    "SELECT events FROM {chunks} "
    "WHERE turn = :turn AND stop = :stop AND length(events) + saved = :size"
)

_PURGE_CHUNKS = f"""DELETE FROM {{chunks}} WHERE {{row_id}} {{in_query}}(
    SELECT place FROM (
        SELECT place, sum(size) OVER (ORDER BY place) - size AS ahead FROM (
            SELECT {{row_id}} AS place, length(events) AS size FROM {{chunks}}
            WHERE {_OF_TURNS} LIMIT {_CHUNKS_PER_PAGE}
        ) AS sizes
    ) AS totals WHERE ahead < {_BYTES_PER_PURGE}
{{end_in}}"""


class SQLTables(Tables):
    """Gathers new rows and changes, so that a write for many turns takes a few statements."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._additions: defaultdict[str, list[tuple[object, ...]]] = defaultdict(list)
        self._changes: defaultdict[int, dict[str, object]] = defaultdict(dict)  # By turn number.

    def flush(self) -> None:
        for table, rows in self._additions.items():
            self._session.insert(table, rows)
        alike = defaultdict(list)
        for number, changes in self._changes.items():
            alike[tuple(changes.items())].append(number)
        for items, numbers in alike.items():
            columns = ", ".join(f"{name} = :{name}" for name, _ in items)
            statement = f"UPDATE {{turns}} SET {columns} WHERE {_BY_NUMBER}"
            self._session.execute(statement, ns=json_list(numbers), **dict(items))
        self._additions.clear()
        self._changes.clear()

    def lock(self, key: str, *, shared: bool = False) -> None:
        self._session.lock(key, shared=shared)

    def progress(self, turn_ids: Collection[str]) -> Mapping[str, Progress]:
        source, ids = f"{{turns}} WHERE {_BY_ID}", json_list(turn_ids)
        self.flush()
        # Apart, since a statement that has waited for a lock does not see the chunks added since.
        self._session.lock_rows(source, ids=ids)
        return {row[0]: Progress(*row) for row in self._select(_PROGRESS, source, ids=ids)}

    def rows(self, turn_ids: Collection[str]) -> Mapping[str, Row]:
        return {turn.id: turn for turn in self._rows(_BY_ID, ids=json_list(turn_ids))}

    def newest(self, stream_key: str) -> Row | None:
        last = "SELECT number FROM {turns} WHERE stream = :key ORDER BY number DESC LIMIT 1"
        return next(iter(self._rows(f"number = ({last})", key=storable(stream_key))), None)

    def owned(self, owner_key: str) -> list[Row]:
        return self._rows("owner = :key", key=storable(owner_key))

    def count_live(self, owner_key: str) -> int:
        return len(self._select("1", "{turns} WHERE owner = :key AND ending = ''", key=owner_key))

    def recent(self, seconds: float) -> dict[str, str]:
        lately = f"{{turns}} AS t WHERE owner != '' AND created > :now - :seconds AND {_IS_KEPT}"
        return dict(self._select("id, owner", lately, seconds=seconds))

    def notices(self) -> Notices:
        rows = self._select(
            "id, cancel, suspect, erased",
            "(SELECT id, cancel, suspect, 0 AS erased FROM {turns} WHERE cancel + suspect > 0 "
            "UNION ALL SELECT id, 0, 0, 1 FROM {turns} "
            f"WHERE ending = '{ERASED}' AND created > :now - {NOTICE_SECONDS}) AS news",
        )
        return Notices(*([row[0] for row in rows if row[flag]] for flag in (1, 2, 3)))

    def lapsed(self) -> list[Row]:
        return self._rows("ending = '' AND (deadline < :now OR leased > :now)", "{lock_or_skip}")

    def unpacked(self, limit: int) -> list[Row]:
        # The sum keeps the database from going by the index of all ended turns.
        waiting = f"ending != '' AND packed < {LOST_POSITION} AND deadline + 0 > :now"
        return self._rows(f"{waiting} ORDER BY packed LIMIT {limit:d}")

    def add(self, turn: Row) -> None:
        self._additions[f"{{turns}} ({', '.join(_GIVEN)})"].append(attrgetter(*_GIVEN)(turn))

    def update(self, turn: Progress, **changes: object) -> None:
        self._changes[turn.number].update(changes)
        for name in changes.keys() & turn.__struct_fields__:
            setattr(turn, name, changes[name])

    def delete(self, turns: Collection[Progress]) -> None:
        numbers = json_list(turn.number for turn in turns)
        for source in (f"{{chunks}} WHERE {_OF_TURNS}", f"{{debts}} WHERE {_OF_TURNS}"):
            self._execute(f"DELETE FROM {source}", ns=numbers)
        self._execute(f"DELETE FROM {{turns}} WHERE {_BY_NUMBER}", ns=numbers)

    def expired(self) -> list[Row]:
        due = f"ending != '' AND deadline <= :now ORDER BY deadline LIMIT {_TURNS_PER_PURGE}"
        return self._rows(due, "{lock_or_skip}")

    def purge(self) -> None:
        """Delete some chunks of expired turns, and the turns that then have none."""
        turns = self.expired()
        numbers = json_list(turn.number for turn in turns)
        self._execute(_PURGE_CHUNKS, ns=numbers)
        has_log = "(SELECT max(stop) FROM {chunks} WHERE turn = number) IS NOT NULL"
        left = self._select("id", f"{{turns}} WHERE {_BY_NUMBER} AND {has_log}", ns=numbers)
        self.delete([turn for turn in turns if [turn.id] not in left])

    def append(self, turn: Progress, chunk: Chunk) -> None:
        saved = plain_size(chunk.events) - len(chunk.events)
        self._additions["{chunks}"].append((turn.number, *chunk, saved))

    def read(self, positions: Mapping[str, int], limit: int) -> dict[str, list[Chunk]]:
        wanted = json.dumps({storable(turn_id): at for turn_id, at in positions.items()})
        rows = self._select(_PAGE_COLUMNS, _PAGE, positions=wanted, limit=limit)
        found: dict[str, list[Chunk]] = {}
        for turn_id, stop, ending, in_hex, number, size in sorted(rows):
            if in_hex is not None:
                events = bytes.fromhex(in_hex)
            elif large := self._session.column(_LARGE, turn=number, stop=stop, size=size):
                [events] = large
            else:  # It has just been merged or deleted.
                return self.read(positions, limit)
            found.setdefault(turn_id, []).append(Chunk(stop, events, ending))
        return found

    def replace(self, turn: Row, position: int, chunk: Chunk) -> None:
        old = "{chunks} WHERE turn = :turn AND stop > :start AND stop <= :stop"
        self._execute(f"DELETE FROM {old}", turn=turn.number, start=position, stop=chunk.stop)
        self.append(turn, chunk)

    def due(self, duty: Duty, limit: int) -> dict[str, int]:
        def debts(condition: str, order: str) -> str:
            return (
                "SELECT * FROM (SELECT id, attempts FROM {debts} CROSS JOIN {turns} "
                f"WHERE duty = :duty AND {condition} AND number = turn AND ending != '' "
                f"AND deadline > :now ORDER BY {order} LIMIT :limit) AS by_{order}"
            )

        # The second kind would otherwise wait for as long as the clock has stepped back.
        kinds = debts("due <= :now", "due"), debts("changed > :now + 1", "changed")
        source = f"({' UNION ALL '.join(kinds)} LIMIT :limit) AS both_kinds"
        return dict(self._select("id, attempts", source, duty=duty, limit=limit))

    def owe(self, turn: Progress, duty: Duty, delay: float) -> None:
        self._additions["{debts}"].append((turn.number, duty, self.now + delay, self.now, 0))

    def postpone(self, turn: Progress, duty: Duty, delay: float, *, taken: bool = False) -> None:
        self._execute(
            "UPDATE {debts} SET due = :now + :delay, changed = :now, attempts = attempts + :taken "
            "WHERE turn = :turn AND duty = :duty",
            turn=turn.number,
            duty=duty,
            delay=delay,
            taken=int(taken),
        )

    def forgive(self, turn: Progress, duty: Duty) -> None:
        debt = "{debts} WHERE turn = :turn AND duty = :duty"
        self._execute(f"DELETE FROM {debt}", turn=turn.number, duty=duty)

    def _rows(self, condition: str, lock: str = "{lock_in_order}", **values: object) -> list[Row]:
        lock = lock if self._session.writes else ""
        source = f"(SELECT * FROM {{turns}} WHERE {condition} {lock}) AS found"
        return [Row(*row) for row in self._select(_ROW, source, **values)]

    def _select(self, columns: str, source: str, **values: object) -> list[Any]:
        self.flush()
        rows = self._session.select(columns, source, **values)
        self.now = self._session.now
        return rows

    def _execute(self, statement: str, **values: object) -> None:
        self.flush()
        self._session.execute(statement, **values)
