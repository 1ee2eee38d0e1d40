"""A store in SQL tables: plain streams, and what the rules for turns leave to a store."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from essessey_sync.core.event import Event
from essessey_sync.stores.base import EventStore, warn_nothing_cleared
from essessey_sync.stores.packing import Chunk, pack_events, unpack_events
from essessey_sync.stores.rules import TableStore
from essessey_sync.stores.sql.session import Session, among, json_list
from essessey_sync.stores.sql.tables import SQLTables
from essessey_sync.stores.turns import key_for


class SQLStore(EventStore, TableStore):
    """A subclass supplies sessions, and says how often to look for what other processes wrote."""

    shared = True

    _busy_poll: float  # Seconds between two looks while chunks keep coming.
    _quiet_poll: float
    _poll_per_turn: float  # A look costs by the turn, so with many turns it is taken less often.
    _found_at = 0.0

    @abstractmethod
    def _session(self, *, write: bool = False) -> AbstractContextManager[Session]: ...

    @contextmanager
    def _step(self, *, write: bool = False) -> Iterator[SQLTables]:
        with self._session(write=write) as session:
            tables = SQLTables(session)
            yield tables
            tables.flush()

    def follow(self, positions: Mapping[str, int], timeout: float) -> dict[str, list[Chunk]]:
        pause = self._busy_poll if time.monotonic() - self._found_at < 1 else self._quiet_poll
        time.sleep(min(timeout, max(pause, len(positions) * self._poll_per_turn)))
        if found := self.read(positions):
            self._found_at = time.monotonic()
        return found

    def purge(self) -> bool:
        with self._step() as tables:
            if not tables.expired():
                return False
        with self._step(write=True) as tables:
            tables.purge()
            return bool(tables.expired())

    def append(self, stream_id: object, event: Event) -> None:
        key, packed = key_for(str(stream_id)), pack_events([event])
        count = "(SELECT count FROM {streams} WHERE key = :key)"
        self._check_room(len(packed), new_turn=False)
        with self._session(write=True) as session:
            self._delete_streams(session, "key = :key AND expires <= :now {lock}", key=key)
            session.execute(
                "INSERT INTO {streams} AS old VALUES (:key, 1, :now + :ttl) ON CONFLICT (key) "
                "DO UPDATE SET count = old.count + 1, expires = excluded.expires",
                key=key,
                ttl=self.ttl,
            )
            added = f"INSERT INTO {{stream_events}} VALUES (:key, {count}, :id, :event)"
            session.execute(added, key=key, id=key_for(event.id), event=packed)
            evicted = f"{{stream_events}} WHERE stream = :key AND position <= {count} - :capacity"
            session.execute(f"DELETE FROM {evicted}", key=key, capacity=self.capacity)
            self._delete_expired_streams(session)

    def since(self, stream_id: object, last_event_id: str | None) -> tuple[list[Event], bool]:
        match = "id = :id" if last_event_id else "position = 1"
        with self._session() as session:
            found = session.column(
                "SELECT event FROM {stream_events} WHERE stream = :key AND position >= ("
                f"SELECT max(position) FROM {{stream_events}} WHERE stream = :key AND {match}"
                ") AND (SELECT expires FROM {streams} WHERE key = :key) > :now ORDER BY position",
                key=key_for(str(stream_id)),
                id=key_for(last_event_id),
            )
        after = found[1:] if last_event_id else found
        return [event for packed in after for event in unpack_events(packed)], bool(found)

    def clear(self, stream_id: object) -> None:
        with self._session(write=True) as session:
            key = key_for(str(stream_id))
            found = self._delete_streams(session, "key = :key {lock}", key=key)
        if not found:
            warn_nothing_cleared()

    def _delete_expired_streams(self, session: Session) -> None:
        self._delete_streams(session, "expires <= :now LIMIT 100 {lock_or_skip}")

    def _delete_streams(self, session: Session, condition: str, **values: object) -> bool:
        source = f"(SELECT key FROM {{streams}} WHERE {condition}) AS found"
        if found := session.select("key", source, **values):
            keys = json_list(key for (key,) in found)
            for table, column in (("{streams}", "key"), ("{stream_events}", "stream")):
                session.execute(f"DELETE FROM {table} WHERE {among(column, 'keys')}", keys=keys)
        return bool(found)
