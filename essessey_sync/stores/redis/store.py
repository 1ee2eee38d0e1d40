"""Turns and plain streams in Redis. The logic is in the Lua files beside this one."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from essessey_sync.core.event import Event
from essessey_sync.core.extras import needs_extra
from essessey_sync.core.process import PerProcess
from essessey_sync.stores.base import (
    DEFAULT_CAPACITY,
    DEFAULT_TTL,
    EventStore,
    warn_nothing_cleared,
)
from essessey_sync.stores.packing import Chunk, pack_events, unpack_events
from essessey_sync.stores.redis.logs import Logs
from essessey_sync.stores.turns import (
    Batch,
    Debt,
    Duty,
    Notices,
    Refusal,
    Seal,
    State,
    TurnRecord,
    TurnStore,
    key_for,
)

if TYPE_CHECKING:
    from redis import Redis, RedisCluster

_to_json = msgspec.json.encode


class RedisEventStore(EventStore, TurnStore):
    """A store on Redis 7 or later, or Valkey: one server, a cluster, or servers behind Sentinel.

    `client` is a URL or the application's own client. Apps that share a server each take a
    `prefix`, here or as `?prefix=` in the URL.
    """

    shared = True
    write_interval = 0.005

    def __init__(
        self,
        client: "str | Redis | RedisCluster",
        capacity: int = DEFAULT_CAPACITY,
        *,
        ttl: float = DEFAULT_TTL,
        prefix: str | None = None,
    ) -> None:
        super().__init__(capacity, ttl)
        with needs_extra("redis"):
            from essessey_sync.stores.redis.server import Server

        self._server = Server(client, prefix)
        self._run = self._server.run
        self._logs = PerProcess(partial(Logs, self._server))

    def close(self) -> None:
        self._server.close()

    # Plain streams

    def append(self, stream_id: object, event: Event) -> None:
        entry = key_for(str(stream_id)), event.id or "", pack_events([event])
        limits = self.capacity, _milliseconds(self.ttl)
        self._run("streams.append", *entry, *limits, needs_room=True, repeatable=False)

    def since(self, stream_id: object, last_event_id: str | None) -> tuple[list[Event], bool]:
        found = self._run("streams.since", key_for(str(stream_id)), last_event_id or "")
        if found == 0:
            return [], False
        return [event for packed in found for event in unpack_events(packed)], True

    def clear(self, stream_id: object) -> None:
        if not self._run("streams.clear", key_for(str(stream_id))):
            warn_nothing_cleared()

    # Turns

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
        obstacle = self._run(
            "store.create",
            *(turn.id, turn.stream_key, turn.owner_key, turn.header),
            *("" if restoring else turn.previous, int(turn.recoverable)),
            *(holder, _milliseconds(term), _milliseconds(ttl)),
            "" if owner_limit is None else owner_limit,
            *((opening.stop, opening.events) if opening else (0, b"")),
            needs_room=not restoring,
            lasting=True,
        )
        if isinstance(obstacle, bytes):
            return "superseded" if obstacle == b"superseded" else "over_limit"
        return _record(obstacle) if obstacle else None

    def claim(
        self, turn_id: str, holder: str, term: float, *, recoverable: bool = False
    ) -> TurnRecord | None:
        return self._find("store.claim", turn_id, holder, _milliseconds(term), int(recoverable))

    def lookup(self, turn_id: str) -> TurnRecord | None:
        return self._find("store.lookup", turn_id)

    def newest(self, stream_key: str) -> TurnRecord | None:
        return self._find("store.newest", stream_key)

    def owned(self, owner_key: str) -> list[TurnRecord]:
        return self._scan("store.owned", owner_key)

    def recent(self, seconds: float) -> dict[str, str]:
        reply = self._run("store.recent", _milliseconds(seconds))
        return msgspec.json.decode(reply, type=dict[str, str])

    def states(self, turn_ids: Collection[str]) -> dict[str, State]:
        reply = self._run("store.states", _to_json(list(turn_ids)))
        return msgspec.json.decode(reply, type=dict[str, State])

    def write(self, batches: Sequence[Batch], term: float) -> dict[str, Refusal]:
        parts = []
        for turn_id, holder, renew, start, stop, events, seal, release, paid in batches:
            terms = _terms(seal, release, paid) if seal else ""
            line = f"{turn_id} {holder} {renew:d} {start} {stop} {len(events)} {terms}\n"
            parts += [line.encode(), events, seal.last.events if seal else b""]
        # A holder writes lost events again, but it forgets a turn that has ended.
        lasting = any(batch.release for batch in batches)
        reply = self._run("store.write", _milliseconds(term), b"".join(parts), lasting=lasting)
        return msgspec.json.decode(reply, type=dict[str, Refusal])

    def read(self, positions: Mapping[str, int]) -> dict[str, list[Chunk]]:
        return self._logs.get().read(positions)

    def follow(self, positions: Mapping[str, int], timeout: float) -> dict[str, list[Chunk]]:
        return self._logs.get().follow(positions, timeout)

    def interrupt(self) -> None:
        self._logs.get().interrupt()

    def request_cancel(self, turn_id: str) -> None:
        self._run("store.cancel", turn_id, lasting=True)

    def erase(self, owner_key: str, stream_key: str | None = None) -> list[TurnRecord]:
        return self._scan("store.erase", owner_key, stream_key or "", lasting=True)

    def notices(self) -> Notices:
        # Lua writes an empty list as {}.
        return Notices._make(map(list, msgspec.json.decode(self._run("store.notices"))))

    def sweep(self, grace: float, *, reap: bool) -> int:
        return int(self._run("store.sweep", _milliseconds(grace), int(reap)))

    def take_debts(self, limits: Mapping[Duty, int], term: float) -> list[Debt]:
        wanted = {duty: limit for duty, limit in limits.items() if limit > 0}
        taken = self._run("store.take_debts", _to_json(wanted), _milliseconds(term))
        return [Debt(_record(turn), duty.decode(), attempt) for turn, duty, attempt in taken]

    def settle_debts(self, delays: Mapping[tuple[str, Duty], float | None]) -> None:
        entries = [
            (turn_id, duty, None if delay is None else _milliseconds(delay))
            for (turn_id, duty), delay in delays.items()
        ]
        self._run("store.settle_debts", _to_json(entries))

    def purge(self) -> bool:
        return bool(self._run("store.purge"))

    def compact(self) -> bool:
        return self._logs.get().compact()

    def _find(self, operation: str, *arguments: object) -> TurnRecord | None:
        fields = self._run(operation, *arguments)
        return _record(fields) if fields else None

    def _scan(self, operation: str, *arguments: object, lasting: bool = False) -> list[TurnRecord]:
        """Run an operation on each page of an owner's turns. Returns its turns, the last first."""
        found, cursor = {}, b"0"
        while True:
            cursor, page = self._run(operation, cursor, *arguments, lasting=lasting)
            for order, fields in page:
                turn = _record(fields)
                found[int(order), turn.id] = turn  # A scan may give a turn twice.
            if cursor == b"0":
                return [found[place] for place in sorted(found, reverse=True)]


def _record(fields: list[Any]) -> TurnRecord:
    header, recoverable, ending, ended_at, overdue, stopped = fields
    return TurnRecord.from_header(header)._replace(
        recoverable=bool(recoverable),
        ending=ending.decode(),
        ended_at=float(ended_at),
        overdue=bool(overdue),
        stopped=bool(stopped),
    )


def _terms(seal: Seal, release: bool, paid: bool) -> str:
    terms = {
        "stop": str(seal.last.stop),
        "size": len(seal.last.events),
        "ending": seal.last.ending,
        "ended_at": repr(seal.ended_at),
        "keep": _milliseconds(seal.keep),
        "debts": {duty: _milliseconds(delay) for duty, delay in seal.debts.items()},
        "release": release,
        "paid": release and paid,
    }
    return _to_json(terms).decode()


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
