"""The one message type: a turn, or a round of it, put back together."""

from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from essessey_sync.core.jsontext import check_depth
from essessey_sync.errors import UnsupportedFormat
from essessey_sync.message.hidden import BlockFilter, Hide, hidden_words

Status = Literal["streaming", "completed", "cancelled", "failed", "truncated"]
ContentBlock = dict[str, Any]
CallState = Literal["approval", "result", "ready", "running"]
"""Of a call with no result: it waits for one of the first two, is free to run, or may have run."""

FORMAT_VERSION = 1
# Far above the limit on what enters a turn, because the first release saved without one.
_MAX_SAVED_DEPTH = 256

# By block type, the fields that are always strings: its content, and those that identify it.
CONTENT_FIELDS = {"text": "text", "thinking": "thinking", "tool_result": "content"}
ID_FIELDS = {"tool_use": ("id", "name"), "tool_result": ("tool_use_id",)}


class Usage(Struct, frozen=True):
    """Token counts. Input excludes both cache counts; output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        counts = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Usage(*map(sum, counts))

    def __bool__(self) -> bool:
        return any(msgspec.structs.astuple(self))


class ErrorInfo(Struct, frozen=True, omit_defaults=True):
    """Why a turn failed or was cut off. If `recovering`, another turn will continue the message."""

    type: str
    message: str
    recovering: bool = False


class ToolCall(Struct, frozen=True):
    """`arguments` is the raw JSON text, and `input` its value, or None if it does not parse."""

    id: str
    name: str
    arguments: str
    input: Any


class Pending(Struct, frozen=True):
    """A call that waits for the client's approval, or for the client to give its result."""

    call: ToolCall
    kind: Literal["approval", "result"]


class Execution(Struct, frozen=True):
    """A call and its whole result."""

    call: ToolCall
    result: str
    is_error: bool = False


class TimelineItem(Struct, frozen=True):
    """Thinking or text in `text`, or a call with its result in `execution`."""

    kind: Literal["thinking", "text", "execution"]
    text: str = ""
    execution: Execution | None = None


class AppEvent(Struct, frozen=True, omit_defaults=True):
    """What the application sent with `pub.event(name, data, key)`."""

    name: str
    data: Any
    key: str | None = None


class ParsedStream(Struct, frozen=True, kw_only=True):
    """A turn as of one moment. `blocks` are dicts in the shape of Anthropic's content blocks."""

    stream_id: str = ""
    message_id: str = ""
    model: str = ""
    status: Status = "streaming"
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: Usage | None = None
    error: ErrorInfo | None = None
    blocks: list[ContentBlock] = []
    events: list[AppEvent] = []
    skipped: int = 0

    call_states: dict[str, CallState] = {}  # By id, for calls that have no result.

    # What the blocks alone do not say. Every int is a position in `blocks`.
    raw_arguments: list[str] = []  # One for each `tool_use` block.
    runnable_blocks: list[int] = []
    unfinished_blocks: list[int] = []
    round_starts: list[int] = []  # Of every round but the first.

    @property
    def text(self) -> str:
        return "".join(block["text"] for block in self.blocks if block["type"] == "text")

    @property
    def thinking(self) -> str:
        return "".join(block["thinking"] for block in self.blocks if block["type"] == "thinking")

    @property
    def tool_calls(self) -> list[ToolCall]:
        return list(self._calls_by_position().values())

    @property
    def runnable_tool_calls(self) -> list[ToolCall]:
        """The calls that are whole, valid, unanswered and from a round that ended in `tool_use`."""
        calls = self._calls_by_position()
        return [calls[position] for position in self.runnable_blocks]

    @property
    def pending(self) -> list[Pending]:
        """The calls for which `turn.proceed` needs an answer. A stop or a failure has none."""
        if self.status not in ("streaming", "completed") or not self.call_states:
            return []
        states = ((call, self.call_states.get(call.id)) for call in self.tool_calls)
        return [Pending(call, state) for call, state in states if state in ("approval", "result")]

    @property
    def executions(self) -> list[Execution]:
        """The calls that have a result, in the order of the calls."""
        return list(self._executions_by_position().values())

    @property
    def timeline(self) -> list[TimelineItem]:
        """Thinking, text and executions, in the order that they started."""
        executions = self._executions_by_position()
        items = []
        for position, block in enumerate(self.blocks):
            kind = block["type"]
            if position in executions:
                items.append(TimelineItem("execution", execution=executions[position]))
            elif kind in ("text", "thinking") and block[kind]:
                items.append(TimelineItem(kind, block[kind]))
        return items

    @property
    def rounds(self) -> list[list[ContentBlock]]:
        """`blocks`, split where the model was asked again."""
        edges = zip([0, *self.round_starts], [*self.round_starts, len(self.blocks)], strict=True)
        return [self.blocks[start:stop] for start, stop in edges if start < stop]

    def redacted(self, hide: Hide) -> Self:
        """Return the message as a reader with this `hide` gets it. It is not for the model."""
        if not (words := hidden_words(hide)):
            return self
        only = BlockFilter(words)
        blocks = list(map(only.shown, self.blocks))
        for position in self.unfinished_blocks:
            if blocks[position].get("hidden") and "input" in blocks[position]:
                blocks[position]["input"] = None
        arguments = [
            ("" if blocks[at]["input"] is None else "{}")
            if blocks[at].get("hidden")
            else call.arguments
            for at, call in self._calls_by_position().items()
        ]
        return msgspec.structs.replace(
            self,
            blocks=blocks,
            events=[AppEvent(e.name, only.event_data(e.name, e.data), e.key) for e in self.events],
            raw_arguments=arguments,
            runnable_blocks=[at for at in self.runnable_blocks if not blocks[at].get("hidden")],
        )

    def to_dict(self) -> dict[str, Any]:
        """Return plain, versioned JSON to store."""
        saved = {"version": FORMAT_VERSION, **msgspec.to_builtins(self)}
        if not self.call_states:
            del saved["call_states"]
        return saved

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Read back what `to_dict()` gave."""
        if not isinstance(saved, dict) or "version" not in saved:
            raise UnsupportedFormat("Expected a dict from to_dict(), which has a 'version' key.")
        try:
            check_depth(saved, _MAX_SAVED_DEPTH)
        except ValueError as error:
            raise UnsupportedFormat(f"The saved message cannot be used: {error}") from None
        if saved["version"] != FORMAT_VERSION:
            raise UnsupportedFormat(
                f"The message was saved in format {saved['version']!r}, and this release reads "
                f"format {FORMAT_VERSION}. Upgrade essessey_sync."
            )
        try:
            message = msgspec.convert(saved, cls)
            message._check_blocks()
        except (msgspec.ValidationError, ValueError) as error:
            raise UnsupportedFormat(f"The saved message is damaged: {error}") from error
        return message

    def _check_blocks(self) -> None:
        """Raise ValueError for what the fields' types allow, and no turn can hold."""
        for position, block in enumerate(self.blocks):
            kind = block.get("type")
            if not isinstance(kind, str):
                raise ValueError(f"The 'type' of block {position} is not a string.")
            for field in (CONTENT_FIELDS.get(kind, "type"), *ID_FIELDS.get(kind, ())):
                if not isinstance(block.get(field), str):
                    raise ValueError(f"The {field!r} of block {position} is not a string.")
            if kind.endswith("tool_use") and "input" not in block:
                raise ValueError(f"Block {position} has no 'input'.")
        calls = {at for at, block in enumerate(self.blocks) if block["type"] == "tool_use"}
        if len(self.raw_arguments) != len(calls):
            raise ValueError("'raw_arguments' does not have one item for each call.")
        if not calls.issuperset(self.runnable_blocks):
            raise ValueError("'runnable_blocks' names a block that is not a call.")
        for name in ("runnable_blocks", "unfinished_blocks", "round_starts"):
            positions = getattr(self, name)
            if positions != sorted({at for at in positions if 0 <= at < len(self.blocks)}):
                raise ValueError(f"{name!r} does not hold positions in 'blocks', in order.")

    def _calls_by_position(self) -> dict[int, ToolCall]:
        uses = (item for item in enumerate(self.blocks) if item[1]["type"] == "tool_use")
        return {
            position: ToolCall(block["id"], block["name"], arguments, block["input"])
            for (position, block), arguments in zip(uses, self.raw_arguments, strict=True)
        }

    def _executions_by_position(self) -> dict[int, Execution]:
        calls = self._calls_by_position()
        unfinished = set(self.unfinished_blocks)
        waiting: dict[str, int] = {}
        found = {}
        for position, block in enumerate(self.blocks):
            if position in calls:
                waiting[block["id"]] = position
            elif block["type"] == "tool_result" and position not in unfinished:
                asked = waiting.pop(block["tool_use_id"], None)
                if asked is not None:
                    is_error = bool(block.get("is_error"))
                    found[asked] = Execution(calls[asked], block["content"], is_error)
        return dict(sorted(found.items()))
