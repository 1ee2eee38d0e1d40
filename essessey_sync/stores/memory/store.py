"""The store in this process's memory."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from essessey_sync.core.process import PerProcess
from essessey_sync.stores.base import DEFAULT_CAPACITY, DEFAULT_TTL
from essessey_sync.stores.memory.streams import MemoryStreams
from essessey_sync.stores.memory.tables import MemoryTables
from essessey_sync.stores.rules import TableStore
from essessey_sync.stores.turns import Chunk


class _Turns:
    def __init__(self) -> None:
        self.changed = threading.Condition()  # Its lock guards the two below.
        self.tables = MemoryTables()
        self.interrupted = False


class InMemoryEventStore(MemoryStreams, TableStore):
    """A store for one process, which holds `max_bytes` of plain streams and as much of turns.

    Past that, the streams that are least active lose events, and the turns that ended first are
    dropped early.
    """

    shared = False
    write_interval = 0.25  # Readers have the producer's own log, so nobody waits for this one.

    def __init__(
        self,
        capacity: int = DEFAULT_CAPACITY,
        *,
        ttl: float = DEFAULT_TTL,
        max_bytes: int = 512 * 1024 * 1024,
    ) -> None:
        super().__init__(capacity, ttl, max_bytes)
        # A forked child starts empty, or it would take its parent's live turns for lost.
        self._turns = PerProcess(_Turns)

    @property
    def is_empty(self) -> bool:
        with self._step() as tables:
            return not tables.turns

    def follow(self, positions: Mapping[str, int], timeout: float) -> dict[str, list[Chunk]]:
        turns = self._turns.get()
        with turns.changed:
            turns.changed.wait_for(lambda: turns.interrupted or self.read(positions), timeout)
            turns.interrupted = False
            return self.read(positions)

    def interrupt(self) -> None:
        turns = self._turns.get()
        with turns.changed:
            turns.interrupted = True
            turns.changed.notify_all()

    def purge(self) -> bool:
        with self._step(write=True) as tables:
            tables.delete([turn for turn in tables.turns.values() if turn.has_expired(tables.now)])
        return False

    @contextmanager
    def _step(self, *, write: bool = False) -> Iterator[MemoryTables]:
        turns = self._turns.get()
        with turns.changed:
            turns.tables.now = time.monotonic()
            yield turns.tables
            if write:
                turns.tables.make_room(self._max_bytes)
                turns.changed.notify_all()
