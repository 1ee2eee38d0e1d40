"""A turn as the Vercel AI SDK's UI message stream.

Its client throws at a chunk that it cannot place, which loses the rest of the answer. So:

- A part starts before its deltas, and a result is sent only for a call that was.
- No step ends while a part is open, since the client forgets the open parts of earlier steps.
- No value has a key that the client's JSON parser refuses.
- `reset-step`, the one chunk that removes parts, goes only to version 7. Otherwise a retracted
  part stays, and the message's metadata names its position. Nor does 6 know a denial's
  `tool-approval-response`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import encode
from essessey_sync.dialects import ui_message as ui
from essessey_sync.dialects.base import Dialect, Reading, Translator
from essessey_sync.dialects.ui_layout import Layout
from essessey_sync.dialects.ui_message import Json
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.block_state import BlockState
from essessey_sync.message.changes import (
    BlocksRetracted,
    BlockStarted,
    BlockStopped,
    Change,
    ContentAdded,
    EventPublished,
    TurnEnded,
    TurnStarted,
)
from essessey_sync.message.parsed import AppEvent

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool-calls",
    "max_tokens": "length",
    "refusal": "content-filter",
}
_RETRACTED = "The call was retracted."

Chunks = Iterator[Json | bytes]


@dataclass(frozen=True)
class AiSdk(Dialect):
    is_version_7: bool = False

    headers: ClassVar = {"X-Vercel-AI-UI-Message-Stream": "v1"}
    is_quick = True

    def translator(self, reading: Reading) -> Translator:
        return _UiChunks(reading.message, self.is_version_7)


class _UiChunks(Translator):
    def __init__(self, message: Accumulator, is_version_7: bool) -> None:
        self._is_version_7 = is_version_7
        self._message = message
        self._layout = Layout()
        self._delta_heads: dict[int, bytes] = {}  # By index, for each part that is open.
        self._calls: dict[str, BlockState] = {}
        self._cited: set[str] = set()
        self._cited_by: dict[int, list[str]] = {}  # By index, the sources that a block added.
        self._has_rejoined = False
        self._in_step = False
        self._step_is_over = False  # It held a retracted round, so the next block needs another.

    def translate(self, change: Change) -> Sequence[Event]:
        if not isinstance(change, ContentAdded):
            return _events(self._chunks(change))
        head = self._delta_heads.get(change.block.index)
        return (Event("", head + encode(change.content) + b"}"),) if head else ()

    def rejoin(self) -> Sequence[Event]:
        self._has_rejoined = True
        return _events([self._opening()])

    def _opening(self) -> Json:
        named = {"messageId": self._message.message_id} if self._message.message_id else {}
        return {"type": "start", **named, "messageMetadata": ui.metadata(self._message)}

    def _chunks(self, change: Change) -> Chunks:
        match change:
            case BlockStarted():
                yield from self._step_for(change.block)
                yield from self._start(change.block)
            case BlockStopped():
                yield from self._stop(change.block)
            case BlocksRetracted(blocks):
                yield from self._retract(blocks)
            case EventPublished(event):
                yield self._data_part(event)
            case TurnStarted():
                yield self._opening()
            case TurnEnded():
                yield from self._end()
                yield b"[DONE]"

    def _step_for(self, block: BlockState) -> Chunks:
        if self._in_step:
            due = block.starts_round or self._step_is_over
            if not due or self._delta_heads or not self._layout.step:
                return
            yield {"type": "finish-step"}
        yield {"type": "start-step"}
        self._layout.start_step()
        self._in_step, self._step_is_over = True, False

    def _start(self, block: BlockState) -> Chunks:
        self._layout.step.append(block)
        if prose := ui.PROSE.get(block.type):
            self._layout.add_part(block)
            yield {"type": f"{prose}-start", "id": str(block.index)}
            delta = {"type": f"{prose}-delta", "id": str(block.index), "delta": None}
        elif ui.is_call(call := block.start):
            self._calls[call["id"]] = block
            if (reused := self._layout.add_call(block)) is not None:
                yield _mark([reused], retracted=False)
            yield {"type": "tool-input-start", "toolName": call["name"], **ui.call_ids(call)}
            delta = {"type": "tool-input-delta", "toolCallId": call["id"], "inputTextDelta": None}
        else:
            return
        self._delta_heads[block.index] = encode(delta).removesuffix(b"null}")

    def _stop(self, state: BlockState) -> Chunks:
        block = state.to_dict()
        if self._delta_heads.pop(state.index, None) is None:
            if call := self._calls.get(ui.answered_call(block)):
                if call.index in self._delta_heads:  # Or its late input would erase the result.
                    yield from self._stop(call)
                yield from self._result(call, ui.outcome(block))
        elif prose := ui.PROSE.get(state.type):
            yield {"type": f"{prose}-end", "id": str(state.index)}
            for source in ui.sources(block, self._cited):
                self._cited_by.setdefault(state.index, []).append(source["sourceId"])
                self._layout.add_part(state)
                yield source
        else:
            cut_off = self._message.ended and not state.closed
            if isinstance(block["input"], dict) and not (cut_off or state.damaged):
                yield _input(block) | ({"providerExecuted": True} if self._is_old(state) else {})
            else:
                yield _input_error(state, ui.BAD_INPUT)

    def _is_old(self, call: BlockState) -> bool:
        """Whether it is from an earlier part, so that a replay must not make the page run it."""
        carried = self._message.carried
        return carried is not None and call.index < carried.blocks

    def _result(self, call: BlockState, outcome: Json) -> Chunks:
        id, state = call.start["id"], outcome.pop("state")
        if state != "output-denied":
            unmarked = {"providerExecuted": False} if self._is_old(call) else {}
            yield {"type": f"tool-{state}", **unmarked, **ui.call_ids(call.start), **outcome}
            return
        if not self._has_rejoined:  # Or the client has the approval, and the user's reason.
            yield _approval_request(id)
            if self._is_version_7:
                yield {"type": "tool-approval-response", "approvalId": id, "approved": False}
        yield {"type": "tool-output-denied", "toolCallId": id}

    def _pending(self) -> Chunks:
        """These wait for the end, because the turn takes no answer before it."""
        for pending in self._message.snapshot().pending if self._message.call_states else ():
            call = self._calls[pending.call.id]
            if pending.kind == "approval":
                yield _approval_request(pending.call.id)
            elif self._is_old(call):
                yield {"providerExecuted": False} | _input(call.to_dict())

    def _data_part(self, event: AppEvent) -> Json:
        self._layout.add_event(event)
        return ui.data_part(event)

    def _retract(self, blocks: Sequence[BlockState]) -> Chunks:
        """Remove what the client can remove, and mark the rest."""
        for block in blocks:
            self._forget_sources(block)
            if ui.is_call(block.start):
                self._calls.pop(block.start["id"], None)
        if self._is_version_7:
            yield from self._reset_step()
        marked = []
        for block in blocks:
            if positions := self._layout.take_positions(block):
                marked += positions
                yield from self._abandon(block)
        if marked:
            yield _mark(marked, retracted=True)
        self._step_is_over = bool(self._layout.step)

    def _reset_step(self) -> Chunks:
        """The client drops the whole of its last step, so what was not retracted is sent again."""
        yield {"type": "reset-step"}
        self._delta_heads.clear()
        for item in self._layout.reset_step():
            if isinstance(item, AppEvent):
                yield self._data_part(item)
            elif item.index not in self._message.retracted:
                self._forget_sources(item)
                yield from self._start(item)
                if item.content and (head := self._delta_heads.get(item.index)):
                    yield head + encode(item.content) + b"}"
                if item.closed:
                    yield from self._stop(item)

    def _abandon(self, block: BlockState) -> Chunks:
        """Leave a retracted block's part neither streaming nor waiting to be run."""
        is_open = self._delta_heads.pop(block.index, None) is not None
        if prose := ui.PROSE.get(block.type):
            if is_open:
                yield {"type": f"{prose}-end", "id": str(block.index)}
        elif is_open:
            yield _input_error(block, _RETRACTED)
        else:
            yield {"type": "tool-output-error", **ui.call_ids(block.start), "errorText": _RETRACTED}

    def _forget_sources(self, block: BlockState) -> None:
        self._cited.difference_update(self._cited_by.pop(block.index, ()))

    def _end(self) -> Chunks:
        message = self._message
        for index in list(self._delta_heads):
            yield from self._stop(message.blocks[index])
        yield from self._pending()
        if self._in_step:
            yield {"type": "finish-step"}
        metadata = {"messageMetadata": ui.metadata(message)}
        if message.status == "completed":
            reason = _FINISH_REASONS.get(message.stop_reason or "end_turn", "other")
            yield {"type": "finish", "finishReason": reason, **metadata}
            return
        yield {"type": "message-metadata", **metadata}
        if message.status == "cancelled":
            yield {"type": "abort"}
        else:
            yield {"type": "error", "errorText": ui.failure_text(message)}


def _events(chunks: Iterable[Json | bytes]) -> list[Event]:
    return [Event("", chunk if isinstance(chunk, bytes) else encode(chunk)) for chunk in chunks]


def _input(call: Json) -> Json:
    fields = {"toolName": call["name"], **ui.call_ids(call)}
    return {"type": "tool-input-available", **fields, "input": ui.safe(call["input"])}


def _approval_request(call_id: str) -> Json:
    return {"type": "tool-approval-request", "approvalId": call_id, "toolCallId": call_id}


def _input_error(call: BlockState, why: str) -> Json:
    fields = {"toolName": call.start["name"], **ui.call_ids(call.start)}
    return {"type": "tool-input-error", **fields, "input": call.arguments, "errorText": why}


def _mark(positions: list[int], *, retracted: bool) -> Json:
    """An object rather than a list, because the client merges it with the earlier marks."""
    marks = dict.fromkeys(map(str, positions), retracted)
    return {"type": "message-metadata", "messageMetadata": {"retracted": marks}}
