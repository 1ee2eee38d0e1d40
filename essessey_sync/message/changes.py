"""What an event did to the message. Every view of a turn is written against these.

However the wire carried a block, it comes as `BlockStarted`, then all of its content as
`ContentAdded`, then `BlockStopped` if it stops. A change's `block` is the live state, which later
events go on changing.
"""

from msgspec import Struct

from essessey_sync.message.block_state import BlockState
from essessey_sync.message.parsed import AppEvent, CallState


class TurnStarted(Struct, frozen=True):
    message_id: str
    stream_id: str
    model: str


class BlockStarted(Struct, frozen=True):
    block: BlockState


class ContentAdded(Struct, frozen=True, gc=False):
    """More of the block's text, thinking, argument JSON or result. It is never empty."""

    block: BlockState
    content: str


class BlockStopped(Struct, frozen=True):
    block: BlockState


class BlocksRetracted(Struct, frozen=True):
    """These blocks have left the message. Those that were open will never stop."""

    blocks: tuple[BlockState, ...]


class CallsMarked(Struct, frozen=True):
    """These calls, by id, are about to run, are free to, or wait for the client."""

    states: dict[str, CallState]


class EventPublished(Struct, frozen=True):
    """An event of the application's. One with a key replaces the last of that name and key."""

    event: AppEvent


class TurnEnded(Struct, frozen=True):
    """The accumulator's `status` says how."""


Change = (
    TurnStarted
    | BlockStarted
    | ContentAdded
    | BlockStopped
    | BlocksRetracted
    | CallsMarked
    | EventPublished
    | TurnEnded
)
