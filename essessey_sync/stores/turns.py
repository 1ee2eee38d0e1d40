"""The private interface between a hub and its store.

The rules that every implementation keeps, each within one atomic step:

- A stream has at most one live turn.
- A turn is claimed once. Only its holder appends, only at the end, and never after its ending.
- A lapsed lease is first marked suspect and given a grace, and reaped only if that passes too. A
  live holder sees the mark and renews, so neither an outage nor a jump of the clock costs a turn.
- Reaping appends a verdict at `VERDICT_POSITION`, which is after every reader.
- Every method is safe to repeat after a lost reply, and raises `StoreUnavailable` for an outage.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

from essessey_sync.core.event import Event

VERDICT_POSITION = 2**53 - 1  # The largest that Lua and JSON hold exactly.

# How a chunk ends its turn, if it does.
ENDED = "ended"
PRODUCER_LOST = "producer_lost"
NEVER_CLAIMED = "never_claimed"

State = Literal["live", "overdue", "ended"]

Refusal = int | Literal["missing", "reaped"]
"""Why a batch was not taken. A number is how many events the store really has."""

pack_events = msgspec.msgpack.Encoder().encode
unpack_events = msgspec.msgpack.Decoder(list[Event]).decode


class TurnRecord(NamedTuple):
    id: str
    stream_key: str
    owner: str | None  # None is anyone.
    stream_id: str
    message_id: str
    model: str
    ended: bool = False
    overdue: bool = False  # Live, but its lease has lapsed.

    @property
    def state(self) -> State:
        return "ended" if self.ended else "overdue" if self.overdue else "live"

    @property
    def header(self) -> str:
        """What never changes, as ASCII to store."""
        return json.dumps(self[:6])

    @classmethod
    def from_header(cls, header: str | bytes, ended: object, overdue: object) -> "TurnRecord":
        return cls._make([*json.loads(header), bool(ended), bool(overdue and not ended)])


class Batch(NamedTuple):
    """The packed events from position `start` up to `stop`. With none, it only renews."""

    turn_id: str
    holder: str
    start: int
    stop: int
    events: bytes
    final: bool
    renew: bool


class Chunk(NamedTuple):
    """A stored batch, or a verdict, which has no events."""

    stop: int
    events: bytes
    ending: str


class Notices(NamedTuple):
    """The ids of the live turns whose holders have something to do."""

    cancelled: list[str]
    suspect: list[str]


class TurnStore(ABC):
    """One process's way into a store."""

    shared: bool
    """Whether other processes see it."""

    linger: float
    """How long a busy writer gathers events between two writes."""

    @property
    def is_empty(self) -> bool:
        """Whether there can be no turn to look after until this process creates one."""
        return False

    @abstractmethod
    def create(self, turn: TurnRecord, holder: str, hold: float, ttl: float) -> TurnRecord | None:
        """Add a turn, unclaimed if `holder` is empty. Returns the live turn in its way, if any."""

    @abstractmethod
    def claim(self, turn_id: str, holder: str, hold: float) -> TurnRecord | None:
        """Take an unclaimed turn's lease for `hold` seconds. Returns None if it cannot."""

    @abstractmethod
    def lookup(self, turn_id: str) -> TurnRecord | None: ...

    @abstractmethod
    def newest(self, stream_key: str) -> TurnRecord | None: ...

    @abstractmethod
    def write(self, batches: Sequence[Batch], hold: float) -> dict[str, Refusal]:
        """Append and renew. Returns only the turns whose batch was refused."""

    @abstractmethod
    def read(self, positions: Mapping[str, int]) -> dict[str, list[Chunk]]:
        """Return the chunks that stop after each position, for the turns that have any."""

    @abstractmethod
    def follow(self, positions: Mapping[str, int], timeout: float) -> dict[str, list[Chunk]]:
        """As `read`, but wait a while for a chunk. It may return early with none."""

    def interrupt(self) -> None:  # noqa: B027
        """Make `follow` return soon, where it would otherwise wait for long."""

    @abstractmethod
    def states(self, turn_ids: Collection[str]) -> dict[str, State]:
        """A turn that the store does not have is left out."""

    @abstractmethod
    def request_cancel(self, turn_id: str) -> None: ...

    @abstractmethod
    def notices(self) -> Notices: ...

    @abstractmethod
    def sweep(self, grace: float, *, reap: bool) -> list[TurnRecord]:
        """Give each lapsed lease a grace, or reap it if it has had one. Returns those reaped."""

    @abstractmethod
    def purge(self) -> bool:
        """Delete some of what has expired, in a short step. Returns whether there is more."""
