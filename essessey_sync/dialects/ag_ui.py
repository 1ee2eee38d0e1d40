"""A turn as a run of the AG-UI protocol.

Its client throws at an event that it cannot place, and adds text to any message that it has. So:

- Whatever is opened is closed before the run ends, and no field is null.
- A message's id is this turn's own, so a later part never adds to an earlier one's.
- The client takes every call with no result for its own to run. So at the end, each call that
  is not the client's has a result.
- No event removes one message. A retracted message is replaced by an empty activity, which the
  client neither shows nor sends back.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import as_text, encode
from essessey_sync.dialects import ui_message as ui
from essessey_sync.dialects.ag_ui_request import RunInput, answer_id, piece_id, read_run_input
from essessey_sync.dialects.base import Dialect, Reading, Translator
from essessey_sync.dialects.ui_message import Json
from essessey_sync.message.block_state import BlockState
from essessey_sync.message.changes import (
    BlocksRetracted,
    BlockStarted,
    BlockStopped,
    Change,
    ContentAdded,
    EventPublished,
    TurnEnded,
)
from essessey_sync.message.parsed import AppEvent, Pending, Usage

_NO_RESULT = "The call has no result."
_RETRACTED = "retracted"
_DECISION = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}

Payloads = Iterator[Json]


class AgUi(Dialect):
    """With the request's `body`, the run has its id, and replaces what it has of the answer."""

    is_quick = True

    def __init__(self, body: bytes | str | Json | None = None) -> None:
        self._input = RunInput("") if body is None else read_run_input(body)[0]

    def translator(self, reading: Reading) -> Translator:
        return _Run(reading, self._input)

    def nothing_to_send(self) -> Sequence[Event]:
        """The client throws at a 204."""
        ids = {"threadId": self._input.thread_id, "runId": self._input.run_id}
        return _events([{"type": "RUN_STARTED", **ids}, {"type": "RUN_FINISHED", **ids}])


class _Run(Translator):
    def __init__(self, reading: Reading, input: RunInput) -> None:
        self._message = reading.message
        self._turn_id = reading.turn_id
        self._input = input
        self._has_started = False
        self._continues = False  # The client has the earlier parts, and has sent their answers.
        self._earlier_usage = Usage()
        self._count = 0  # Of the message ids that have been made.
        self._members: dict[str, list[BlockState]] = {}  # The blocks of each message, by its id.
        self._owners: dict[BlockState, str] = {}  # The id of each block's message.
        self._latest = ""  # The id of the assistant's message that the next block may join.
        self._open: dict[BlockState, Json] = {}  # The event that adds to each, less its `delta`.
        self._unanswered: dict[str, BlockState] = {}

    def translate(self, change: Change) -> Sequence[Event]:
        opening = () if self._has_started else _events(self._begin())
        return [*opening, *_events(self._payloads(change))]

    def rejoin(self) -> Sequence[Event]:
        self._continues = True
        return _events([{"type": "RUN_STARTED", **self._ids()}])

    def _ids(self) -> Json:
        return {
            "threadId": self._input.thread_id or self._message.stream_id,
            "runId": self._input.run_id or self._turn_id,
        }

    def _begin(self) -> Payloads:
        self._has_started = True
        if self._message.carried:
            self._earlier_usage = self._message.usage
        yield {"type": "RUN_STARTED", **self._ids()}
        messages, ours = self._input.messages, self._message.message_id
        first = next(
            (at for at, each in enumerate(messages) if answer_id(each["id"]) == ours), None
        )
        if first is not None:
            kept, stale = messages[:first], messages[first:]
            # A snapshot leaves reasoning alone, so the first makes ordinary messages of it.
            blanks = [{"id": each["id"], "role": "assistant"} for each in stale]
            yield {"type": "MESSAGES_SNAPSHOT", "messages": [*kept, *blanks]}
            yield {"type": "MESSAGES_SNAPSHOT", "messages": kept}

    def _payloads(self, change: Change) -> Payloads:
        match change:
            case ContentAdded(block, content):
                yield from self._add(block, content)
            case BlockStarted(block):
                yield from self._start(block)
            case BlockStopped(block):
                yield from self._close(block)
                yield from self._result(block)
            case BlocksRetracted(blocks):
                yield from self._retract(blocks)
            case EventPublished(event):
                yield self._app_event(event)
            case TurnEnded():
                yield from self._end()

    def _new_id(self) -> str:
        self._count += 1
        return piece_id(self._message.message_id, self._turn_id, self._count)

    def _start(self, block: BlockState) -> Payloads:
        """A round's text and the calls that follow it are one message, as they are for a model."""
        if block.starts_round or block.type == "thinking":
            self._latest = ""
        is_call = ui.is_call(block.start)
        if block.type == "thinking":
            id = self._new_id()
        elif is_call or block.type == "text":
            last = self._members[self._latest][-1] if self._latest else None
            if last is None or not (is_call or (last.type == "text" and last.closed)):
                self._latest = self._new_id()
            id = self._latest
        else:
            call_id = ui.answered_call(block.start)
            if self._continues and self._message.call_states.get(call_id) == "result":
                self._unanswered.pop(call_id, None)  # The client gave this result, and has it.
            return
        self._owners[block] = id
        self._members.setdefault(id, []).append(block)
        if is_call:
            call = {"toolCallId": block.start["id"]}
            self._unanswered[block.start["id"]] = block
            self._open[block] = {"type": "TOOL_CALL_ARGS", **call}
            named = {"toolCallName": block.start["name"], "parentMessageId": id}
            yield {"type": "TOOL_CALL_START", **call, **named}

    def _add(self, block: BlockState, content: str) -> Payloads:
        """Prose opens only now, so that a block that is hidden makes no message."""
        if block not in self._open:
            ids = {"messageId": self._owners.get(block)}
            if block.type == "text":
                yield {"type": "TEXT_MESSAGE_START", **ids, "role": "assistant"}
                self._open[block] = {"type": "TEXT_MESSAGE_CONTENT", **ids}
            elif block.type == "thinking":
                yield {"type": "REASONING_START", **ids}
                yield {"type": "REASONING_MESSAGE_START", **ids, "role": "reasoning"}
                self._open[block] = {"type": "REASONING_MESSAGE_CONTENT", **ids}
            else:
                return
        yield {**self._open[block], "delta": content}

    def _close(self, block: BlockState) -> Payloads:
        if (adding := self._open.pop(block, None)) is None:
            return
        if block.type == "text":
            yield {**adding, "type": "TEXT_MESSAGE_END"}
        elif block.type == "thinking":
            yield {**adding, "type": "REASONING_MESSAGE_END"}
            yield {**adding, "type": "REASONING_END"}
        else:
            if block.arguments != block.content:  # They came in its start, not in fragments.
                yield {**adding, "delta": block.arguments}
            yield {**adding, "type": "TOOL_CALL_END"}

    def _result(self, state: BlockState) -> Payloads:
        if call := self._unanswered.pop(ui.answered_call(state.start), None):
            yield from self._close(call)
            block = state.to_dict()
            flags = {"isError": ui.is_failure(block), "denied": bool(block.get("denied"))}
            yield self._tool_message(call, as_text(block.get("content", "")), **flags)

    def _tool_message(self, call: BlockState, content: str, **flags: bool) -> Json:
        ids = {"messageId": self._new_id(), "toolCallId": call.start["id"]}
        metadata = {name: True for name, is_set in flags.items() if is_set}
        given = {"metadata": metadata} if metadata else {}
        return {"type": "TOOL_CALL_RESULT", **ids, "role": "tool", "content": content, **given}

    def _retract(self, blocks: Sequence[BlockState]) -> Payloads:
        """A message goes whole. Its other blocks are sent again, and so are those after them."""
        retracted = set(blocks)
        again: list[BlockState] = []
        for id, members in list(self._members.items()):
            if again or not retracted.isdisjoint(members):
                del self._members[id]
                for block in members:
                    yield from self._close(block)
                yield _activity(id, _RETRACTED, {})
                again += (block for block in members if block not in retracted)
        for id, call in list(self._unanswered.items()):
            if call in retracted:
                result = self._tool_message(self._unanswered.pop(id), _RETRACTED)
                yield from (result, _activity(result["messageId"], _RETRACTED, {}))
        self._latest = ""
        for block in again:
            yield from self._send_again(block)
        self._latest = ""

    def _send_again(self, block: BlockState) -> Payloads:
        unanswered = dict(self._unanswered)
        yield from self._start(block)
        self._unanswered = unanswered
        if block.content:
            yield from self._add(block, block.content)
        if block.closed:
            yield from self._close(block)

    def _app_event(self, event: AppEvent) -> Json:
        if event.key is None:
            return {"type": "CUSTOM", "name": event.name, "value": event.data}
        id = f"{self._message.message_id}:{event.name}:{event.key}"
        return _activity(id, event.name, {"key": event.key, "data": event.data})

    def _end(self) -> Payloads:
        for block in list(self._open):
            yield from self._close(block)
        message = self._message.snapshot()
        approvals = [each for each in message.pending if each.kind == "approval"]
        left = [each.call.id for each in message.pending if each.kind == "result"]
        left += [call.id for call in message.runnable_tool_calls]
        waiting = {*left, *(each.call.id for each in approvals)}
        for id, call in self._unanswered.items():
            if id not in waiting:
                yield self._tool_message(call, _NO_RESULT, isError=True)
        fields = {"metadata": ui.metadata(message), **self._usage()}
        if message.status in ("failed", "truncated"):
            code = message.error.type if message.error else message.status
            yield {"type": "RUN_ERROR", "message": ui.failure_text(message), "code": code, **fields}
            return
        outcome: Json = {"type": "success", **({"pendingToolCallIds": left} if left else {})}
        if message.status == "cancelled":
            outcome = {"type": "cancelled"}
        elif approvals:
            outcome = {"type": "interrupt", "interrupts": list(map(_interrupt, approvals))}
        yield {"type": "RUN_FINISHED", **self._ids(), "outcome": outcome, **fields}

    def _usage(self) -> Json:
        """Without that of earlier parts. AG-UI counts cached tokens as input too."""
        now, before = map(msgspec.structs.astuple, (self._message.usage, self._earlier_usage))
        usage = Usage(*(max(0, total - had) for total, had in zip(now, before, strict=True)))
        read, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
        input = usage.input_tokens + read + written
        counts = {
            **({"model": self._message.model} if self._message.model else {}),
            "inputTokens": input,
            "outputTokens": usage.output_tokens,
            "totalTokens": input + usage.output_tokens,
            "cachedInputTokens": read,
            "cacheWriteInputTokens": written,
        }
        return {"usage": [counts]} if usage else {}


def _interrupt(pending: Pending) -> Json:
    return {
        "id": pending.call.id,
        "reason": "tool_call",
        "message": f"Allow {pending.call.name}?",
        "toolCallId": pending.call.id,
        "responseSchema": _DECISION,
    }


def _activity(id: str, kind: str, content: dict[str, Any]) -> Json:
    return {"type": "ACTIVITY_SNAPSHOT", "messageId": id, "activityType": kind, "content": content}


def _events(payloads: Iterable[Json]) -> list[Event]:
    return [Event("", encode(payload)) for payload in payloads]
