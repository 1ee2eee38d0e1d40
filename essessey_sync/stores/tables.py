"""What `rules.py` asks of the place where turns are kept. Nothing here decides anything."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

import msgspec

from essessey_sync.stores.turns import Chunk, Duty, Notices

ERASED = "erased"  # The `ending` of a row that has nothing left but its id.
NOTICE_SECONDS = 60.0  # How long the creation or the erasure of a turn is news.


class Progress(msgspec.Struct, gc=False):
    """The part of a turn's row that each write needs. A flag is 0 or 1."""

    id: str
    number: int = 0  # The tables give it. A later turn of a stream has a higher one.
    holder: str = ""
    sealed: str = ""  # The ending that its holder gave it.
    ending: str = ""
    cancel: int = 0  # 1 if it was asked to stop. Once it has ended, -1, which is no notice.
    suspect: int = 0
    deadline: float = 0.0  # Of the lease until the turn ends, and then of its retention.
    keep: float = 0.0  # How long it is kept after it ends.
    stored: int = 0  # How many events its log has before the last chunk. The tables count them.

    def has_expired(self, now: float) -> bool:
        return bool(self.ending) and self.deadline <= now


class Row(Progress, gc=False):
    """All that is kept of a turn beside its log and its debts."""

    stream: str = ""
    owner: str = ""
    header: str = ""
    ttl: float = 0.0
    created: float = 0.0  # For an erased turn, when it was erased.
    leased: float = 0.0  # When the lease got its deadline.
    recoverable: int = 0
    ended_at: str = ""  # A number as text, because SQLite would round it on the way out.
    packed: int = 0  # The position up to which the log has been repacked.


class Tables(ABC):
    """One atomic step. If it may write, no other step changes the turns that it has been given.

    A row that has expired is returned like any other, unless a method says otherwise.
    """

    now: float
    """The store's clock, as of the last look at the tables."""

    @property
    def unix_time(self) -> float:
        return self.now

    def lock(self, key: str, *, shared: bool = False) -> None:  # noqa: B027
        """Hold an owner's key, or after it a stream's, where steps that write can overlap."""

    # Turns

    @abstractmethod
    def progress(self, turn_ids: Collection[str]) -> Mapping[str, Progress]: ...

    @abstractmethod
    def rows(self, turn_ids: Collection[str]) -> Mapping[str, Row]: ...

    @abstractmethod
    def newest(self, stream_key: str) -> Row | None: ...

    @abstractmethod
    def owned(self, owner_key: str) -> list[Row]: ...

    @abstractmethod
    def count_live(self, owner_key: str) -> int: ...

    @abstractmethod
    def recent(self, seconds: float) -> dict[str, str]:
        """As `TurnStore.recent`, without turns that have expired or been erased."""

    @abstractmethod
    def notices(self) -> Notices: ...

    @abstractmethod
    def lapsed(self) -> list[Row]:
        """Return turns that have not ended, and whose lease does not span the present."""

    @abstractmethod
    def unpacked(self, limit: int) -> list[Row]:
        """Return ended turns whose `packed` is below `LOST_POSITION`, and that have not expired.

        It may add live ones that have many events past `packed`.
        """

    @abstractmethod
    def add(self, turn: Row) -> None: ...

    @abstractmethod
    def update(self, turn: Progress, **changes: object) -> None:
        """Change fields, in `turn` and in the tables."""

    @abstractmethod
    def delete(self, turns: Collection[Row]) -> None:
        """Delete turns with their logs and debts."""

    # Logs

    @abstractmethod
    def append(self, turn: Progress, chunk: Chunk) -> None: ...

    @abstractmethod
    def read(self, positions: Mapping[str, int], limit: int) -> dict[str, list[Chunk]]:
        """As `TurnStore.read`, up to the chunk that takes the plain size past `limit`.

        Chunks that are nearest to their position come first, so that a long backlog holds up no
        other turn. A chunk with an ending is held back until its turn has ended.
        """

    @abstractmethod
    def replace(self, turn: Row, position: int, chunk: Chunk) -> None:
        """Put `chunk` in place of those that stop after `position` and no later than it does."""

    # Debts

    @abstractmethod
    def due(self, duty: Duty, limit: int) -> dict[str, int]:
        """By turn id, return how often each due debt has been taken, for ended turns still kept."""

    @abstractmethod
    def owe(self, turn: Progress, duty: Duty, delay: float) -> None: ...

    @abstractmethod
    def postpone(self, turn: Progress, duty: Duty, delay: float, *, taken: bool = False) -> None:
        """If there is such a debt, have it fall due after `delay`, and count it if `taken`."""

    @abstractmethod
    def forgive(self, turn: Progress, duty: Duty) -> None: ...
