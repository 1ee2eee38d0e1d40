"""What iterating a `Stream` gives: immutable events, made for `match`."""

from dataclasses import dataclass, field
from typing import Any

from essessey_sync.message.block_state import BlockState
from essessey_sync.message.changes import (
    BlocksRetracted,
    BlockStarted,
    BlockStopped,
    Change,
    ContentAdded,
    EventPublished,
    TurnStarted,
)
from essessey_sync.message.parsed import ErrorInfo, ParsedStream, ToolCall
from essessey_sync.message.replay import Replay

Moment = tuple[Replay, int]


@dataclass(frozen=True, slots=True)
class _MidTurn:
    _at: Moment | None = field(default=None, kw_only=True, repr=False, compare=False)

    @property
    def partial(self) -> ParsedStream:
        """The whole message as of this event, however late it is read."""
        return ParsedStream() if self._at is None else Replay.message_after(*self._at)


@dataclass(frozen=True, slots=True)
class StartEvent(_MidTurn):
    message_id: str
    stream_id: str
    model: str


@dataclass(frozen=True, slots=True)
class TextStartEvent(_MidTurn):
    index: int


@dataclass(frozen=True, slots=True)
class TextDeltaEvent(_MidTurn):
    index: int
    delta: str


@dataclass(frozen=True, slots=True)
class TextEndEvent(_MidTurn):
    index: int
    text: str


@dataclass(frozen=True, slots=True)
class ThinkingStartEvent(_MidTurn):
    index: int


@dataclass(frozen=True, slots=True)
class ThinkingDeltaEvent(_MidTurn):
    index: int
    delta: str


@dataclass(frozen=True, slots=True)
class ThinkingEndEvent(_MidTurn):
    index: int
    thinking: str


@dataclass(frozen=True, slots=True)
class ToolCallStartEvent(_MidTurn):
    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class ToolCallDeltaEvent(_MidTurn):
    """`delta` is a fragment of the argument JSON."""

    index: int
    delta: str


@dataclass(frozen=True, slots=True)
class ToolCallEndEvent(_MidTurn):
    index: int
    tool_call: ToolCall


@dataclass(frozen=True, slots=True)
class ToolResultEvent(_MidTurn):
    """The whole result of the call with the id `tool_use_id`."""

    index: int
    tool_use_id: str
    result: str
    is_error: bool


@dataclass(frozen=True, slots=True)
class CustomEvent(_MidTurn):
    """What the application sent with `pub.event(name, data, key)`."""

    name: str
    data: Any
    key: str | None = None


@dataclass(frozen=True, slots=True)
class RetractEvent(_MidTurn):
    """The blocks with these indexes have left the message. `partial` is what remains."""

    indexes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class DoneEvent:
    """The turn completed or was cancelled."""

    message: ParsedStream


@dataclass(frozen=True, slots=True)
class ErrorEvent:
    """The turn failed, was cut off or broke the protocol. `message` is what had arrived."""

    message: ParsedStream
    error: ErrorInfo


TypedEvent = (
    StartEvent
    | TextStartEvent
    | TextDeltaEvent
    | TextEndEvent
    | ThinkingStartEvent
    | ThinkingDeltaEvent
    | ThinkingEndEvent
    | ToolCallStartEvent
    | ToolCallDeltaEvent
    | ToolCallEndEvent
    | ToolResultEvent
    | CustomEvent
    | RetractEvent
    | DoneEvent
    | ErrorEvent
)

_DELTAS: dict[str, type[TextDeltaEvent | ThinkingDeltaEvent | ToolCallDeltaEvent]] = {
    "text": TextDeltaEvent,
    "thinking": ThinkingDeltaEvent,
    "tool_use": ToolCallDeltaEvent,
}


def typed_event(change: Change, at: Moment) -> TypedEvent | None:
    """Return the event for a change, if it has one. The `Stream` makes the ending's itself."""
    if isinstance(change, ContentAdded):
        delta = _DELTAS.get(change.block.type)
        return delta(change.block.index, change.content, _at=at) if delta else None
    match change:
        case BlockStarted(block):
            return _started(block, at)
        case BlockStopped(block):
            return _stopped(block, at)
        case BlocksRetracted(blocks):
            return RetractEvent(tuple(block.index for block in blocks), _at=at)
        case EventPublished(event):
            return CustomEvent(event.name, event.data, event.key, _at=at)
        case TurnStarted(message_id, stream_id, model):
            return StartEvent(message_id, stream_id, model, _at=at)
    return None


def _started(block: BlockState, at: Moment) -> TypedEvent | None:
    match block.type:
        case "text":
            return TextStartEvent(block.index, _at=at)
        case "thinking":
            return ThinkingStartEvent(block.index, _at=at)
        case "tool_use":
            return ToolCallStartEvent(block.index, block.start["id"], block.start["name"], _at=at)
    return None


def _stopped(block: BlockState, at: Moment) -> TypedEvent | None:
    match block.type:
        case "text":
            return TextEndEvent(block.index, block.content, _at=at)
        case "thinking":
            return ThinkingEndEvent(block.index, block.content, _at=at)
        case "tool_use":
            return ToolCallEndEvent(block.index, block.tool_call, _at=at)
        case "tool_result":
            id, is_error = block.start["tool_use_id"], bool(block.start.get("is_error"))
            return ToolResultEvent(block.index, id, block.content, is_error, _at=at)
    return None
