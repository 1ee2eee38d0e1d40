"""The flat view of a turn, for simple loops."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import NOT_JSON
from essessey_sync.errors import ReadError
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.block_state import BlockState
from essessey_sync.message.changes import BlocksRetracted, BlockStopped, ContentAdded
from essessey_sync.message.parsed import ParsedStream, ToolCall, Usage
from essessey_sync.message.reassemble import check_event, settled, source_error

_DELTAS: dict[str, Literal["text_delta", "thinking_delta"]] = {
    "text": "text_delta",
    "thinking": "thinking_delta",
}


class StreamEvent(Struct, frozen=True):
    """The fields that do not apply to `type` are empty. `raw` is the payload it came from."""

    type: Literal["text_delta", "thinking_delta", "tool_call", "retract", "done"]
    text: str = ""
    tool_call: ToolCall | None = None
    usage: Usage | None = None
    stop_reason: str | None = None
    raw: dict[str, Any] = {}
    partial: ParsedStream | None = None


def stream_events(source: Iterable[Event]) -> Iterator[StreamEvent]:
    """Yield text and thinking as they come, each call whose JSON is whole, and last `done`.

    `retract` takes back what a round gave, and its `partial` is the message that remains.
    A failed turn raises `TurnFailed`, and a cut-off one `StreamClosedBeforeTerminal`, in place of
    `done`. The source is left open.
    """
    turn = Accumulator()
    event: Any = None
    cause = None
    try:
        for event in source:
            for change in turn.feed(event):
                if isinstance(change, ContentAdded):
                    if kind := _DELTAS.get(change.block.type):
                        yield StreamEvent(kind, change.content, None, None, None, _payload(event))
                elif isinstance(change, BlockStopped) and (call := _whole_call(change.block)):
                    yield StreamEvent("tool_call", tool_call=call, raw=_payload(event))
                elif isinstance(change, BlocksRetracted):
                    yield StreamEvent("retract", raw=_payload(event), partial=turn.snapshot())
            if turn.status != "streaming":
                break
    except Exception as failure:
        check_event(event)
        cause = failure
    turn.truncate(None if cause is None else source_error(cause))
    try:
        message = settled(turn.snapshot())
    except ReadError as error:
        raise error from cause
    yield StreamEvent("done", "", None, message.usage, message.stop_reason, _payload(event))


def _whole_call(block: BlockState) -> ToolCall | None:
    if block.type != "tool_use" or block.damaged:
        return None
    call = block.tool_call
    return None if call.input is None else call


def _payload(event: Event) -> Any:
    try:
        return event.json()
    except NOT_JSON:  # Only a part of the payload that the accumulator ignores is malformed.
        return {"type": event.event}
