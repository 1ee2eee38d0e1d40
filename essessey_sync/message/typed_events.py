"""What iterating a `Stream` gives: immutable events, made for `match`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from essessey_sync.message.accumulator import Accumulator, Change
from essessey_sync.message.block_state import BlockState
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
    """What the application sent with `pub.event(name, data)`."""

    name: str
    data: Any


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
    | DoneEvent
    | ErrorEvent
)

_DELTAS: dict[str, type[TextDeltaEvent | ThinkingDeltaEvent | ToolCallDeltaEvent]] = {
    "text": TextDeltaEvent,
    "thinking": ThinkingDeltaEvent,
    "tool_use": ToolCallDeltaEvent,
}


def typed_events(change: Change, turn: Accumulator, at: Moment) -> Iterator[TypedEvent]:
    """Yield the events for a change that `turn` has just taken, other than its ending."""
    kind, subject, content = change
    if kind == "delta":
        if subject.type in _DELTAS:
            yield _DELTAS[subject.type](subject.index, content, _at=at)
    elif kind == "block_start":
        yield from _opened(subject, at)
    elif kind == "block_stop":
        yield from _closed(subject, at)
    elif kind == "custom":
        yield CustomEvent(subject.name, subject.data, _at=at)
    elif kind == "start":
        yield StartEvent(turn.message_id, turn.stream_id, turn.model, _at=at)
        for block in turn.blocks.values():
            yield from _opened(block, at)
            yield from _closed(block, at)


def _opened(block: BlockState, at: Moment) -> Iterator[TypedEvent]:
    if block.type == "text":
        yield TextStartEvent(block.index, _at=at)
    elif block.type == "thinking":
        yield ThinkingStartEvent(block.index, _at=at)
    elif block.type == "tool_use":
        yield ToolCallStartEvent(block.index, block.start["id"], block.start["name"], _at=at)
    if block.content and block.type in _DELTAS:  # So that the deltas add up to the whole.
        yield _DELTAS[block.type](block.index, block.content, _at=at)


def _closed(block: BlockState, at: Moment) -> Iterator[TypedEvent]:
    if block.type == "text":
        yield TextEndEvent(block.index, block.content, _at=at)
    elif block.type == "thinking":
        yield ThinkingEndEvent(block.index, block.content, _at=at)
    elif block.type == "tool_use":
        yield ToolCallEndEvent(block.index, block.tool_call, _at=at)
    elif block.type == "tool_result":
        id, is_error = block.start["tool_use_id"], bool(block.start.get("is_error"))
        yield ToolResultEvent(block.index, id, block.content, is_error, _at=at)
