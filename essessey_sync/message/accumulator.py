"""The one state machine that turns events into a message. It does no I/O and takes no lock.

The rules that it keeps:

- A turn has one start, and nothing counts after its terminal event.
- A block starts once, and takes deltas until it stops. Blocks may interleave.
- A retracted block leaves the message and takes no more events. Its index is not used again.
- An event that breaks a rule, or does not parse, is logged, counted and passed over. A tool call
  that may have lost a fragment that way is never runnable.
- A turn whose start was missed is `truncated`, however it ends, unless it failed. So is one
  that another turn's start interrupts.
"""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import NOT_JSON, decode, may_be_too_deep
from essessey_sync.errors import InvalidStreamEvent
from essessey_sync.message import payloads, wire
from essessey_sync.message.block_state import BlockState
from essessey_sync.message.changes import (
    BlocksRetracted,
    BlockStarted,
    BlockStopped,
    CallsMarked,
    Change,
    ContentAdded,
    EventPublished,
    TurnEnded,
    TurnStarted,
)
from essessey_sync.message.parsed import AppEvent, CallState, ErrorInfo, ParsedStream, Status, Usage
from essessey_sync.message.payloads import decode_delta
from essessey_sync.message.wire import BLOCK_DELTA

logger = logging.getLogger(__name__)

_LOGGED_SKIPS = 10
_ENDED = (TurnEnded(),)


class Accumulator:
    """Feed it events and take snapshots. If `strict`, a broken rule is `InvalidStreamEvent`."""

    def __init__(self, *, strict: bool = False, quiet: bool = False) -> None:
        self._strict = strict
        self._logged_skips = 0 if quiet else _LOGGED_SKIPS
        self.stream_id = ""
        self.message_id = ""
        self.model = ""
        self.status: Status = "streaming"
        self.stop_reason: str | None = None
        self.stop_sequence: str | None = None
        self.usage = Usage()
        self.error: ErrorInfo | None = None
        self.skipped = 0
        self.started = False
        self.blocks: dict[int, BlockState] = {}
        self.open_blocks: dict[int, BlockState] = {}
        self.retracted: set[int] = set()
        self.call_states: dict[str, CallState] = {}  # By id, until the call's result is whole.
        self.carried: payloads.Carried | None = None  # If the turn continues a message.
        self._intact: list[BlockState] = []  # Started since the last skip that cost a fragment.
        self._events: dict[tuple[str, str] | int, AppEvent] = {}  # By name and key, or position.
        self._round: list[BlockState] = []  # Since the last boundary that the producer marked.

    @property
    def ended(self) -> bool:
        return self.status != "streaming"

    def feed(self, event: Event) -> Sequence[Change]:
        """Apply one event, and return what it changed that a view might show."""
        if self.status != "streaming":
            return ()
        try:
            if event.event != BLOCK_DELTA:
                return self._apply(event)
            payload = decode_delta(event.data)
            delta = payload.delta
            block = self.open_blocks.get(payload.index)
            if block is None:
                return self._join_midway(payload, event)
            if delta.type != block.delta_type:
                self._add_detail(block, event)
                return ()
            content = delta.thinking or delta.text or delta.partial_json
            if content:
                block.parts.append(content)
                return (ContentAdded(block, content),)
            if delta.thinking is delta.text is delta.partial_json is None:
                raise ValueError("The delta has no content field.")
        except InvalidStreamEvent:
            if self._strict:
                raise
            self._skip(event, "it cannot follow the events before it")
            if self.ended:
                return _ENDED
        except (*NOT_JSON, KeyError):
            self._skip(event, "its payload is malformed or nested too deeply")
            if event.event in (BLOCK_DELTA, "message"):
                self._damage_open_blocks()
        return ()

    def truncate(self, error: ErrorInfo | None = None) -> None:
        """Record that the source is over. A turn that has its ending keeps it."""
        if not self.ended:
            self.status = "truncated"
            self.error = error

    def snapshot(self, indexes: Collection[int] | None = None) -> ParsedStream:
        """Return the message so far, or only the blocks with these indexes."""
        wanted = sorted(self.blocks if indexes is None else indexes)
        states = [self.blocks[index] for index in wanted if index not in self.retracted]
        blocks = [state.to_dict() for state in states]
        return ParsedStream(
            stream_id=self.stream_id,
            message_id=self.message_id,
            model=self.model,
            status=self.status,
            stop_reason=self.stop_reason,
            stop_sequence=self.stop_sequence,
            usage=self.usage or None,
            error=self.error,
            blocks=blocks,
            events=list(self._events.values()) if indexes is None else [],
            skipped=self.skipped,
            call_states=self._states_of(states),
            raw_arguments=[state.arguments for state in states if state.type == "tool_use"],
            runnable_blocks=self._runnable(states, blocks),
            unfinished_blocks=[at for at, state in enumerate(states) if not state.closed],
            round_starts=[at for at, state in enumerate(states) if at and state.starts_round],
        )

    def _states_of(self, blocks: list[BlockState]) -> dict[str, CallState]:
        ids = (b.start["id"] for b in blocks if b.type == "tool_use") if self.call_states else ()
        return {id: self.call_states[id] for id in ids if id in self.call_states}

    def _runnable(self, states: list[BlockState], blocks: list[dict[str, Any]]) -> list[int]:
        if self.status not in ("streaming", "completed") or not self.started:
            return []
        waiting: dict[str, int] = {}
        for position, (state, block) in enumerate(zip(states, blocks, strict=True)):
            if state.type == "tool_result":
                waiting.pop(block["tool_use_id"], None)
            elif (
                state.type == "tool_use"
                and state.closed
                and not (state.damaged or block.get("hidden"))
                and isinstance(block["input"], dict)
            ):
                marked = self.call_states.get(block["id"])
                is_asked_for = (state.round_stop or self.stop_reason) == "tool_use"
                if marked == "ready" or (marked is None and is_asked_for):
                    waiting[block["id"]] = position
        return sorted(waiting.values())

    def _apply(self, event: Event) -> Sequence[Change]:
        if event.event != wire.ERROR and may_be_too_deep(event.data):
            decode(event.data, wire.MAX_PAYLOAD_DEPTH)
        match event.event:
            case wire.BLOCK_START:
                return self._start_block(msgspec.json.decode(event.data, type=payloads.BlockStart))
            case wire.BLOCK_STOP:
                stop = msgspec.json.decode(event.data, type=payloads.BlockStop)
                return (self._stop_block(stop.index),)
            case wire.BLOCK_RETRACT:
                retraction = msgspec.json.decode(event.data, type=payloads.BlockRetract)
                return self._retract(retraction.indexes)
            case wire.BLOCK_STATUS:
                status = msgspec.json.decode(event.data, type=payloads.BlockStatus)
                self.call_states |= status.calls
                self._revise_usage(status.usage)
                return (CallsMarked(status.calls),)
            case wire.MESSAGE_START:
                start = msgspec.json.decode(event.data, type=payloads.MessageStart)
                return self._start(start.message)
            case wire.MESSAGE_DELTA:
                update = msgspec.json.decode(event.data, type=payloads.MessageDelta)
                self.stop_reason = update.delta.stop_reason or self.stop_reason
                self.stop_sequence = update.delta.stop_sequence or self.stop_sequence
                self.model = update.delta.model or self.model
                self._revise_usage(update.usage)
                return ()
            case wire.MESSAGE_STOP:
                if not self.started:
                    self.truncate()
                else:
                    self.status = "cancelled" if self.stop_reason == "cancelled" else "completed"
                return _ENDED
            case wire.ERROR:
                self._fail(event)
                return _ENDED
            case wire.PING:
                return ()
        return self._apply_unknown(event)

    def _apply_unknown(self, event: Event) -> Sequence[Change]:
        payload, key = event.json(), None
        if isinstance(payload, dict):
            name = str(payload.get("type"))
            if event.event == "message" and name in wire.PROTOCOL_NAMES:
                return self.feed(Event(name, event.data))  # A gateway dropped the event names.
            if payload.keys() == {"type", "data"}:
                payload = payload["data"]
            elif payload.keys() == {"type", "data", "key"} and isinstance(payload["key"], str):
                payload, key = payload["data"], payload["key"]
        if event.event == wire.FRAMES_SKIPPED and type(payload) is int:
            self.skipped += payload
        published = AppEvent(event.event, payload, key)
        self._events[len(self._events) if key is None else (event.event, key)] = published
        return (EventPublished(published),)

    def _start(self, message: payloads.Message) -> list[Change]:
        if self.started or self.blocks:
            if (message.id or "") != self.message_id:  # Or two turns would be joined into one.
                self.truncate(ErrorInfo(InvalidStreamEvent.code, "Another turn began."))
            raise InvalidStreamEvent("A message_start came when the turn had already begun.")
        self.started = True
        self.carried = message.carried
        self.stop_reason = message.stop_reason or self.stop_reason
        self.message_id = message.id or ""
        self.stream_id = message.stream_id or ""
        self.model = message.model or self.model
        self._revise_usage(message.usage)
        changes: list[Change] = [TurnStarted(self.message_id, self.stream_id, self.model)]
        for index, content_block in enumerate(message.content or ()):  # These come whole.
            changes += self._start_block(payloads.BlockStart(index, content_block))
            changes.append(self._stop_block(index))
        return changes

    def _start_block(self, start: payloads.BlockStart) -> Sequence[Change]:
        if start.index in self.blocks or start.index in self.retracted:
            raise InvalidStreamEvent(f"Block {start.index} was started twice.")
        block = BlockState(start.index, start.content_block)
        if start.previous_round is not None:
            for earlier in self._round:
                earlier.round_stop = start.previous_round
            self._round = []
            block.starts_round = True
        elif self._round and self._round[-1].type == "tool_result":
            block.starts_round = block.type != "tool_result"
        self._round.append(block)
        self._intact.append(block)
        self.blocks[start.index] = self.open_blocks[start.index] = block
        if block.parts:
            return BlockStarted(block), ContentAdded(block, block.content)
        return (BlockStarted(block),)

    def _stop_block(self, index: int) -> BlockStopped:
        if index not in self.open_blocks:
            raise InvalidStreamEvent(f"A stop came for block {index}, which is not open.")
        block = self.open_blocks.pop(index)
        block.closed = True
        if block.type == "tool_result":
            self.call_states.pop(block.start["tool_use_id"], None)
        return BlockStopped(block)

    def _retract(self, indexes: set[int]) -> Sequence[Change]:
        """An index of no block is passed over, so that the others still leave the message."""
        blocks = tuple(self.blocks.pop(index) for index in sorted(indexes) if index in self.blocks)
        for block in blocks:
            block.closed = True
            self.open_blocks.pop(block.index, None)
            self.retracted.add(block.index)
            if block.type == "tool_use":
                self.call_states.pop(block.start["id"], None)
        return (BlocksRetracted(blocks),) if blocks else ()

    def _join_midway(self, payload: payloads.BlockDelta, event: Event) -> Sequence[Change]:
        """Keep the prose of a block whose start was missed along with the turn's."""
        kind = payload.delta.type.removesuffix("_delta")
        if payload.index in self.blocks:
            self.blocks[payload.index].damaged = True
        if self.started or self._strict or kind not in ("text", "thinking"):
            raise InvalidStreamEvent(f"A delta came for block {payload.index}, which is not open.")
        started = self._start_block(payloads.BlockStart(payload.index, {"type": kind}))
        return (*started, *self.feed(event))

    def _add_detail(self, block: BlockState, event: Event) -> None:
        delta = decode(event.data, wire.MAX_PAYLOAD_DEPTH)["delta"]
        if block.delta_type is not None and delta["type"] in wire.DELTA_FIELDS:
            raise ValueError("The delta is for another type of block.")
        block.add_detail(delta)

    def _damage_open_blocks(self) -> None:
        """The delta that was skipped may have been for any of them."""
        for block in self._intact:
            block.damaged |= not block.closed
        self._intact = []

    def _fail(self, event: Event) -> None:
        """An `error` ends the turn even if its payload says nothing of use."""
        try:
            payload = event.json()
        except NOT_JSON:
            payload = None
        payload = payload if isinstance(payload, dict) else {}
        error = payload.get("error")
        error = error if isinstance(error, dict) else {"message": error}
        self.status = "failed"
        self.stop_reason = self.stop_sequence = None
        kind, text = str(error.get("type") or "error"), str(error.get("message") or "")
        self.error = ErrorInfo(kind, text, recovering=error.get("recovering") is True)
        self.model = str(payload.get("model") or self.model)
        self._revise_usage(payload.get("usage"))

    def _revise_usage(self, counts: object) -> None:
        if isinstance(counts, dict):
            given = {n: counts[n] for n in Usage.__struct_fields__ if type(counts.get(n)) is int}
            self.usage = msgspec.structs.replace(self.usage, **given)

    def _skip(self, event: Event, why: str) -> None:
        self.skipped += 1
        if self.skipped <= self._logged_skips:
            logger.warning("Skipped a %.64r event: %s.", event.event, why)
