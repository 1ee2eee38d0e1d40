"""Reading, following and repacking turns' logs. The server's part is in logs.lua."""

import secrets
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec

from essessey_sync.stores.packing import MERGE_BYTES, Chunk, merge_chunks, plain_size
from essessey_sync.stores.turns import LOST_POSITION

if TYPE_CHECKING:
    from essessey_sync.stores.redis.server import Server

_PAGE_BYTES = 2 << 20
_MAX_INLINE_BYTES = 8192  # store.lua has the same number.
_MIN_ENTRIES = 4  # What one XREAD may give for each turn, however many turns there are.
_POLL_SECONDS = 0.02
_TURNS_PER_COMPACTION = 64


class Logs:
    """Each process has its own, so that `interrupt` reaches only that process's `follow`."""

    def __init__(self, server: "Server") -> None:
        self._server = server
        self._log_prefix = f"{server.base}log:"
        self._wake_key = f"{server.base}wake:{secrets.token_hex(8)}"
        self._last_wake = b"0-0"

    def read(self, positions: Mapping[str, int], room: int = _PAGE_BYTES) -> dict[str, list[Chunk]]:
        wanted = [(turn_id, str(position)) for turn_id, position in positions.items()]
        reply = self._server.run("logs.read", msgspec.json.encode(wanted), room)
        return {
            turn_id.decode(): [
                Chunk(int(stop), events, ending.decode())
                for stop, events, ending in zip(flat[::3], flat[1::3], flat[2::3], strict=True)
            ]
            for turn_id, flat in reply
        }

    def follow(self, positions: Mapping[str, int], timeout: float) -> dict[str, list[Chunk]]:
        """Wait in XREAD, and leave to `read` what that cannot give or cannot limit."""
        if len(positions) > 10:  # A read costs by the turn, so let more gather for each.
            time.sleep(len(positions) * 2e-5)
        count = max(_MIN_ENTRIES, _PAGE_BYTES // _MAX_INLINE_BYTES // (len(positions) or 1))
        keys = [self._log_prefix + turn_id for turn_id in positions]
        ids = [b"0-%d" % position for position in positions.values()]
        words = "COUNT", count, "STREAMS", *keys, self._wake_key, *ids, self._last_wake
        reply = self._server.read_streams(*words, block=timeout)
        if reply is None:  # One of the logs has been repacked.
            if not (found := self.read(positions)):
                time.sleep(min(timeout, _POLL_SECONDS))
            return found

        found, behind = {}, {}
        for key, entries in reply:
            if (name := key.decode()) == self._wake_key:
                self._last_wake = entries[-1][0]
                continue
            turn_id, chunks = name.removeprefix(self._log_prefix), []
            for entry_id, (_, events, _, ending) in entries:
                stop = int(entry_id[2:])
                if not events and stop != LOST_POSITION:  # A large chunk, which is kept apart.
                    break
                chunks.append(Chunk(stop, events, ending.decode()))
            if chunks:
                found[turn_id] = chunks
            if len(chunks) < len(entries) or len(chunks) == count:
                behind[turn_id] = chunks[-1].stop if chunks else positions[turn_id]
        for turn_id, chunks in self.read(behind).items() if behind else ():
            found.setdefault(turn_id, []).extend(chunks)
        return found

    def interrupt(self) -> None:
        self._server.run("logs.wake", self._wake_key)

    def compact(self) -> bool:
        room = MERGE_BYTES
        for _ in range(_TURNS_PER_COMPACTION):
            if not (taken := self._server.run("logs.take_unpacked")):
                return False
            room -= self._pack_next(taken[0].decode(), int(taken[1]))
            if room <= 0:
                break
        return True

    def _pack_next(self, turn_id: str, position: int) -> int:
        """Repack the chunks that follow a position. Returns their size."""
        if not (chunks := self.read({turn_id: position}, MERGE_BYTES).get(turn_id)):
            self._server.run("logs.stop_packing", turn_id)
            return 0
        chunk = merge_chunks(chunks) if chunks[0].events else chunks[0]
        size = plain_size(chunk.events)
        self._server.run("logs.add_packed", turn_id, position, *chunk, size)
        return size
