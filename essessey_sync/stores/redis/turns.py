"""A hub's turns in Redis. The logic is in store.lua."""

import secrets
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from essessey_sync.stores.redis.server import Server, milliseconds
from essessey_sync.stores.turns import Batch, Chunk, Notices, Refusal, State, TurnRecord, TurnStore


class RedisTurns(TurnStore):
    shared = True
    linger = 0.005

    def __init__(self, server: Server) -> None:
        self._server = server
        self._log_prefix = f"{server.prefix}log:"
        # A blocked XREAD also watches this key, so that an entry there interrupts it.
        self._wake_key = f"{server.prefix}wake:{secrets.token_hex(8)}"
        self._last_wake = b"0-0"
        self._unanswered: deque[str] = deque()  # Sweeps that may have reaped, by their tokens.

    def create(self, turn: TurnRecord, holder: str, hold: float, ttl: float) -> TurnRecord | None:
        times = milliseconds(hold), milliseconds(ttl)
        return self._record("create", turn.id, turn.stream_key, turn.header, holder, *times)

    def claim(self, turn_id: str, holder: str, hold: float) -> TurnRecord | None:
        return self._record("claim", turn_id, holder, milliseconds(hold))

    def lookup(self, turn_id: str) -> TurnRecord | None:
        return self._record("lookup", turn_id)

    def newest(self, stream_key: str) -> TurnRecord | None:
        return self._record("newest", stream_key)

    def write(self, batches: Sequence[Batch], hold: float) -> dict[str, Refusal]:
        packed = b"".join(
            f"{turn_id} {holder} {start} {stop} {final:d} {renew:d} {len(events)}\n".encode()
            + events
            for turn_id, holder, start, stop, events, final, renew in batches
        )
        refused = self._server.run("write", milliseconds(hold), packed)
        return {turn.decode(): int(why) if why.isdigit() else why.decode() for turn, why in refused}

    def read(self, positions: Mapping[str, int]) -> dict[str, list[Chunk]]:
        keys, ids = self._streams(positions)
        return self._chunks(self._server.command("XREAD", "STREAMS", *keys, *ids))

    def follow(self, positions: Mapping[str, int], timeout: float) -> dict[str, list[Chunk]]:
        if len(positions) > 10:  # A read costs by the turn, so let more gather for each.
            time.sleep(len(positions) * 2e-5)
        keys, ids = self._streams(positions)
        streams = *keys, self._wake_key, *ids, self._last_wake
        words = "XREAD", "BLOCK", milliseconds(timeout), "STREAMS", *streams
        return self._chunks(self._server.command(*words, block=timeout))

    def interrupt(self) -> None:
        self._server.run("wake", self._wake_key)

    def states(self, turn_ids: Collection[str]) -> dict[str, State]:
        words = self._server.run("states", " ".join(turn_ids)).decode().split()
        return dict(zip(words[::2], words[1::2], strict=True))

    def request_cancel(self, turn_id: str) -> None:
        self._server.run("cancel", turn_id)

    def notices(self) -> Notices:
        return Notices._make(ids.decode().split() for ids in self._server.run("notices"))

    def sweep(self, grace: float, *, reap: bool) -> list[TurnRecord]:
        try:
            token = self._unanswered.pop()
        except IndexError:
            token = secrets.token_hex(8)
        try:
            headers = self._server.run("sweep", milliseconds(grace), int(reap), token)
        except Exception:
            self._unanswered.append(token)
            raise
        return [TurnRecord.from_header(header, True, False) for header in headers]

    def purge(self) -> bool:
        return False  # Keys expire by themselves.

    def _record(self, operation: str, *arguments: object) -> TurnRecord | None:
        fields = self._server.run(operation, *arguments)
        return TurnRecord.from_header(*fields) if fields else None

    def _streams(self, positions: Mapping[str, int]) -> tuple[list[str], list[bytes]]:
        keys = [self._log_prefix + turn_id for turn_id in positions]
        return keys, [b"0-%d" % position for position in positions.values()]

    def _chunks(self, reply: Any) -> dict[str, list[Chunk]]:
        found = {}
        for key, entries in reply.items() if isinstance(reply, dict) else reply or ():  # RESP 3, 2
            name = key.decode()
            if name.startswith(self._log_prefix):
                found[name.removeprefix(self._log_prefix)] = [
                    Chunk(int(id[2:]), fields[1], fields[3].decode()) for id, fields in entries
                ]
            else:
                self._last_wake = entries[-1][0]
        return found
