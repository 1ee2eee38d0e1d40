"""What a hub asks of its store. It is private, and one contract suite holds every store to it.

A turn is *live*, then *sealed*, then *ended*. A sealed turn has its ending, but readers do not get
it yet and its stream is still taken, so that `on_end` can run first.

The rules that every store keeps, each within one atomic step:

- A stream has at most one turn that has not ended.
- A turn is claimed once. Only its holder appends, only at the end, and never after the seal.
- A lapsed lease is first marked suspect and given a grace, and is reaped only if that passes too.
  A live holder sees the mark and renews, so neither an outage nor a jump of the clock costs a turn.
- A turn has one ending. Reaping a sealed turn releases the ending that it has. Reaping any other
  appends a chunk with no events at `LOST_POSITION`, which is after every reader.
- A debt is work that some process owes to an ended turn. It lasts until it is paid, or until the
  turn expires or is erased.
- An erased turn leaves only its id, so that its holder cannot take it for lost and write it again.
- Every method is safe to repeat after a lost reply, and raises `StoreUnavailable` for an outage.
- Any thread may call any method, also in a forked child, which opens connections of its own.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from essessey_sync.stores.packing import Chunk as Chunk
from essessey_sync.stores.packing import pack_events as pack_events
from essessey_sync.stores.packing import unpack_events as unpack_events

LOST_POSITION = 2**53 - 1  # The largest that Lua and JSON hold exactly.

# The endings that a store gives to the turns that it reaps. The hub names those that it seals.
PRODUCER_LOST = "producer_lost"
RECOVERING = "recovering"  # As the one above, for a turn that is `recoverable`.
NEVER_CLAIMED = "never_claimed"

State = Literal["live", "overdue", "ended", "erased"]
"""A sealed turn counts as live, or as overdue."""

Duty = Literal["on_end", "on_lost", "recover"]

Refusal = int | Literal["missing", "reaped", "erased"]
"""Why a batch was not taken. A number is how many events the store really has."""


def key_for(*names: str | None) -> str:
    """Return a key of fixed length and alphabet that no other names give."""
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()


class TurnRecord(NamedTuple):
    """The fields before `recoverable` never change, and are stored together as the `header`."""

    id: str
    stream_key: str
    owner: str | None  # None is anyone.
    stream_id: str
    message_id: str
    model: str
    started_at: float = 0.0  # Unix time. Format 1 has neither this nor the fields after it.
    metadata: str = "{}"
    has_on_end: bool = False  # The hub that created it has that callback.
    part: int = 1
    previous: str = ""  # The id of the turn whose message this one continues.
    recoveries: int = 0  # How often the message has been recovered, this turn included.

    recoverable: bool = False  # Set by `create` or `claim`.
    ending: str = ""  # Empty until it has ended, also while it is sealed.
    ended_at: float = 0.0  # Unix time: the seal's, or the store's if it reaped the turn.
    overdue: bool = False  # It has not ended, and its lease has lapsed.
    stopped: bool = False  # It was asked to stop, before its end or after.

    @property
    def state(self) -> State:
        return "ended" if self.ending else "overdue" if self.overdue else "live"

    @property
    def owner_key(self) -> str:
        return key_for(self.owner)

    @property
    def header(self) -> str:
        """What never changes, as ASCII to store."""
        return json.dumps(self[: self._fields.index("recoverable")])

    @classmethod
    def from_header(cls, header: str | bytes) -> "TurnRecord":
        return cls(*json.loads(header))


class Seal(NamedTuple):
    """A turn's ending. `last` is appended to its log when the turn is released."""

    last: Chunk
    ended_at: float
    keep: float  # How long the turn is kept after its release, in place of its `ttl`.
    debts: Mapping[Duty, float]  # What it is owed, each with the seconds from the seal until due.


class Batch(NamedTuple):
    """One write of a holder. The store acts on the fields in this order.

    The packed `events` run from position `start` up to `stop`, and may be none. If the log does not
    end at `start`, the batch is refused, though it still renews. A turn that nobody holds goes to
    the writer, since the store must have forgotten the claim. A second seal changes nothing. Once
    a turn has ended with its holder's seal, that holder's batches are taken and change nothing.
    """

    turn_id: str
    holder: str
    renew: bool
    start: int
    stop: int
    events: bytes
    seal: Seal | None = None
    release: bool = False  # End the turn, and free its stream. Such a batch also has the seal.
    paid: bool = False  # With the release, drop the `on_end` debt.


class Debt(NamedTuple):
    turn: TurnRecord
    duty: Duty
    attempt: int  # 1 the first time that it is taken.


class Notices(NamedTuple):
    """The ids of turns that a process may have to act on."""

    cancelled: list[str]  # Asked to stop, and not ended yet.
    suspect: list[str]
    erased: list[str]  # Within the last minute.


class TurnStore(ABC):
    """Times are in seconds. A `term` is how long a lease lasts from now."""

    shared: bool
    """Whether other processes see it."""

    write_interval: float
    """How long a busy process gathers events between two writes."""

    @property
    def is_empty(self) -> bool:
        """Whether there can be no turn to look after until this process creates one."""
        return False

    @abstractmethod
    def close(self) -> None:
        """Close connections. They open again if the store is used."""

    # Starting

    @abstractmethod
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
        """Add a turn, unclaimed if `holder` is empty, with a log that starts with `opening`.

        Returns None if the store now has it, or else the first of these that applies:

        - "superseded": the turn was erased, or it has a `previous` that is not the stream's newest
          turn. `restoring` waives the second, for a turn that the store has lost.
        - the stream's newest turn, if that has not ended.
        - "over_limit": the owner already has `owner_limit` turns that have not ended.

        The turn that was the stream's newest is kept for at most `ttl` more, so that it can never
        be the newest again.
        """

    @abstractmethod
    def claim(
        self, turn_id: str, holder: str, term: float, *, recoverable: bool = False
    ) -> TurnRecord | None:
        """Take the lease of a turn that nobody else holds. Returns None if it cannot.

        With an empty `holder` the turn stays unclaimed, and only its deadline moves.
        """

    # Finding

    @abstractmethod
    def lookup(self, turn_id: str) -> TurnRecord | None: ...

    @abstractmethod
    def newest(self, stream_key: str) -> TurnRecord | None: ...

    @abstractmethod
    def owned(self, owner_key: str) -> list[TurnRecord]:
        """Return all of the owner's turns, the last created first, whatever others have."""

    @abstractmethod
    def recent(self, seconds: float) -> dict[str, str]:
        """Return the owner's key of each turn created that lately, up to a minute, by turn id."""

    @abstractmethod
    def states(self, turn_ids: Collection[str]) -> dict[str, State]:
        """A turn that the store knows nothing of is left out."""

    # The log

    @abstractmethod
    def write(self, batches: Sequence[Batch], term: float) -> dict[str, Refusal]:
        """Act on one batch for each of several turns. Returns only those that were refused."""

    @abstractmethod
    def read(self, positions: Mapping[str, int]) -> dict[str, list[Chunk]]:
        """Return the first chunks that stop after each position, for the turns that have any.

        One call gives a few megabytes at most, plus one chunk of any size, so ask again for more.
        The first chunk may start before the position. `unpack_events` reads each.
        """

    @abstractmethod
    def follow(self, positions: Mapping[str, int], timeout: float) -> dict[str, list[Chunk]]:
        """As `read`, but wait a while for a chunk. It may return early with none."""

    def interrupt(self) -> None:  # noqa: B027
        """Make `follow` return soon, where it would otherwise wait for long."""

    # Stopping

    @abstractmethod
    def request_cancel(self, turn_id: str) -> None:
        """Mark a turn as `stopped` for good. Until it has ended, it is also in the notices."""

    @abstractmethod
    def erase(self, owner_key: str, stream_key: str | None = None) -> list[TurnRecord]:
        """Delete the owner's turns, or one stream's, with their logs and debts. Returns them.

        The id of one that had not ended is remembered for its `ttl` and an hour more, and any
        other for a minute.
        """

    @abstractmethod
    def notices(self) -> Notices: ...

    # Upkeep

    @abstractmethod
    def sweep(self, grace: float, *, reap: bool) -> int:
        """Give each lapsed lease a grace, or reap it if it has had one. Returns how many it reaped.

        A turn that is reaped with no seal is at once owed `on_end` and `on_lost`, and `recover` too
        if its ending is `RECOVERING`.
        """

    @abstractmethod
    def take_debts(self, limits: Mapping[Duty, int], term: float) -> list[Debt]:
        """Return at most so many debts of each duty that are due and whose turn has ended.

        Each falls due again after `term`, so that no other process takes it meanwhile. Debts of
        other duties cost this call nothing, and finding none needs no write.
        """

    @abstractmethod
    def settle_debts(self, delays: Mapping[tuple[str, Duty], float | None]) -> None:
        """By turn id and duty, have each debt fall due after a delay, or drop it for None.

        A debt that the store does not have is passed over.
        """

    @abstractmethod
    def purge(self) -> bool:
        """Delete some of what has expired, in a short step. Returns whether there is more."""

    @abstractmethod
    def compact(self) -> bool:
        """Repack the logs of some turns, in a short step. Returns whether there is more.

        Every process calls this about once a second. Readers get the same events afterwards.
        """
