"""The flat view of a turn, for simple loops."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import NOT_JSON
from essessey_sync.errors import ReadError
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.block_state import BlockState
from essessey_sync.message.parsed import ToolCall, Usage
from essessey_sync.message.reassemble import check_event, settled, source_error


class StreamEvent(Struct, frozen=True):
    """The fields that do not apply to `type` are empty. `raw` is the payload it came from."""

    type: Literal["text_delta", "thinking_delta", "tool_call", "done"]
    text: str = ""
    tool_call: ToolCall | None = None
    usage: Usage | None = None
    stop_reason: str | None = None
    raw: dict[str, Any] = {}


def stream_events(source: Iterable[Event]) -> Iterator[StreamEvent]:
    """Yield text and thinking as they come, each call whose JSON is whole, and last `done`.

    A failed turn raises `TurnFailed`, and a cut-off one `StreamClosedBeforeTerminal`, in place of
    `done`. The source is left open.
    """
    turn = Accumulator()
    event: Any = None
    cause = None
    try:
        for event in source:
            change = turn.feed(event)
            if change is None:
                continue
            kind, block, content = change
            if kind == "delta":
                if block.type == "text":
                    yield StreamEvent("text_delta", content, raw=_payload(event))
                elif block.type == "thinking":
                    yield StreamEvent("thinking_delta", content, raw=_payload(event))
            elif kind == "end":
                break
            elif kind == "start":
                for block in turn.blocks.values():
                    yield from _carried(block, event)
                    yield from _whole_call(block, event)
            elif kind == "block_start":
                yield from _carried(block, event)
            elif kind == "block_stop":
                yield from _whole_call(block, event)
    except Exception as failure:
        check_event(event)
        cause = failure
    turn.truncate(None if cause is None else source_error(cause))
    try:
        message = settled(turn.snapshot())
    except ReadError as error:
        raise error from cause
    yield StreamEvent("done", "", None, message.usage, message.stop_reason, _payload(event))


def _carried(block: BlockState, start: Event) -> Iterator[StreamEvent]:
    if block.type == "text" and block.content:
        yield StreamEvent("text_delta", block.content, raw=_payload(start))
    elif block.type == "thinking" and block.content:
        yield StreamEvent("thinking_delta", block.content, raw=_payload(start))


def _whole_call(block: BlockState, stop: Event) -> Iterator[StreamEvent]:
    if block.type == "tool_use" and not block.damaged:
        call = block.tool_call
        if call.input is not None:
            yield StreamEvent("tool_call", tool_call=call, raw=_payload(stop))


def _payload(event: Event) -> Any:
    try:
        return event.json()
    except NOT_JSON:  # The accumulator took it, so what is wrong is in a part that nobody needs.
        return {"type": event.event}
