"""The one state machine that turns events into a message. It does no I/O and takes no lock.

The rules that it keeps:

- A turn has one start, and nothing counts after its terminal event.
- A block starts once, and takes deltas until it stops. Blocks may interleave.
- An event that breaks a rule, or does not parse, is logged, counted and passed over. A tool call
  that may have lost a fragment that way is never runnable.
- A turn whose start was missed is `truncated`, however it ends, unless it failed. So is one
  that another turn's start interrupts.
"""

import logging
from collections.abc import Collection
from typing import Any, Literal

import msgspec
from msgspec import Struct

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import NOT_JSON
from essessey_sync.errors import InvalidStreamEvent
from essessey_sync.message import wire
from essessey_sync.message.block_state import BlockState
from essessey_sync.message.parsed import AppEvent, ErrorInfo, ParsedStream, Status, Usage

logger = logging.getLogger(__name__)

Change = tuple[Literal["start", "block_start", "delta", "block_stop", "custom", "end"], Any, str]
"""What an event did: the kind, its `BlockState` or `AppEvent` if any, and a delta's content."""

_LOGGED_SKIPS = 10


class _Content(Struct, gc=False):
    type: str
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None


class _BlockDelta(Struct, gc=False):
    index: int
    delta: _Content


class _BlockStart(Struct):
    index: int
    content_block: dict[str, Any]
    previous_round: str | None = None


class _BlockStop(Struct):
    index: int


class _BlockRetract(Struct):
    indexes: list[int]


class _Message(Struct):
    id: str | None = None
    content: list[dict[str, Any]] | None = None
    stream_id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: dict[str, Any] | None = None


class _MessageStart(Struct):
    message: _Message


class _MessageDelta(Struct):
    delta: _Message
    usage: dict[str, Any] | None = None


_decode_delta = msgspec.json.Decoder(_BlockDelta).decode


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
        self._events: list[AppEvent] = []
        self._round: list[BlockState] = []  # Since the last boundary that the producer marked.

    @property
    def ended(self) -> bool:
        return self.status != "streaming"

    def feed(self, event: Event) -> Change | None:
        """Apply one event. Returns None if there is nothing for a view to show."""
        if self.status != "streaming":
            return None
        try:
            if event.event != wire.BLOCK_DELTA:
                return self._apply(event)
            payload = _decode_delta(event.data)
            delta = payload.delta
            block = self.open_blocks.get(payload.index) or self._join_midway(payload)
            if delta.type != block.delta_type:
                self._add_detail(block, event)
                return None
            content = delta.thinking or delta.text or delta.partial_json
            if content:
                block.parts.append(content)
                return "delta", block, content
            if delta.thinking is delta.text is delta.partial_json is None:
                raise ValueError("The delta has no content field.")
        except InvalidStreamEvent:
            if self._strict:
                raise
            self._skip(event, "it cannot follow the events before it")
            if self.ended:
                return "end", None, ""
        except (*NOT_JSON, KeyError):
            self._skip(event, "its payload is malformed")
            if event.event in (wire.BLOCK_DELTA, "message"):
                for block in self.open_blocks.values():
                    block.damaged = True
        return None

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
            events=list(self._events) if indexes is None else [],
            skipped=self.skipped,
            raw_arguments=[state.arguments for state in states if state.type == "tool_use"],
            runnable_blocks=self._runnable(states, blocks),
            unfinished_blocks=[at for at, state in enumerate(states) if not state.closed],
            round_starts=[at for at, state in enumerate(states) if at and state.starts_round],
        )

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
                and not state.damaged
                and isinstance(block["input"], dict)
                and (state.round_stop or self.stop_reason) == "tool_use"
            ):
                waiting[block["id"]] = position
        return sorted(waiting.values())

    def _apply(self, event: Event) -> Change | None:
        match event.event:
            case wire.BLOCK_START:
                start = msgspec.json.decode(event.data, type=_BlockStart)
                return "block_start", self._start_block(start), ""
            case wire.BLOCK_STOP:
                index = msgspec.json.decode(event.data, type=_BlockStop).index
                if index not in self.open_blocks:
                    raise InvalidStreamEvent(f"A stop came for block {index}, which is not open.")
                block = self.open_blocks.pop(index)
                block.closed = True
                return "block_stop", block, ""
            case wire.BLOCK_RETRACT:
                for index in msgspec.json.decode(event.data, type=_BlockRetract).indexes:
                    self.blocks.pop(index).closed = True
                    self.open_blocks.pop(index, None)
                    self.retracted.add(index)
                return None
            case wire.MESSAGE_START:
                self._start(msgspec.json.decode(event.data, type=_MessageStart).message)
                return "start", None, ""
            case wire.MESSAGE_DELTA:
                update = msgspec.json.decode(event.data, type=_MessageDelta)
                self.stop_reason = update.delta.stop_reason or self.stop_reason
                self.stop_sequence = update.delta.stop_sequence or self.stop_sequence
                self._revise_usage(update.usage)
                return None
            case wire.MESSAGE_STOP:
                if not self.started:
                    self.truncate()
                else:
                    self.status = "cancelled" if self.stop_reason == "cancelled" else "completed"
                return "end", None, ""
            case wire.ERROR:
                self._fail(event)
                return "end", None, ""
            case wire.PING:
                return None
        return self._apply_unknown(event)

    def _apply_unknown(self, event: Event) -> Change | None:
        payload = event.json()
        if isinstance(payload, dict):
            name = str(payload.get("type"))
            if event.event == "message" and name in wire.PROTOCOL_NAMES:
                return self.feed(Event(name, event.data))  # A gateway dropped the event names.
            if payload.keys() == {"type", "data"}:
                payload = payload["data"]
        self._events.append(AppEvent(event.event, payload))
        return "custom", self._events[-1], ""

    def _start(self, message: _Message) -> None:
        if self.started or self.blocks:
            if (message.id or "") != self.message_id:  # What follows would be spliced on.
                self.truncate(ErrorInfo(InvalidStreamEvent.code, "Another turn began."))
            raise InvalidStreamEvent("A message_start came when the turn had already begun.")
        self.started = True
        self.stop_reason = message.stop_reason or self.stop_reason
        self.message_id = message.id or ""
        self.stream_id = message.stream_id or ""
        self.model = message.model or self.model
        self._revise_usage(message.usage)
        for index, content_block in enumerate(message.content or ()):  # These come whole.
            self._start_block(_BlockStart(index, content_block))
            self.open_blocks.pop(index).closed = True

    def _start_block(self, start: _BlockStart) -> BlockState:
        if start.index in self.blocks:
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
        self.blocks[start.index] = self.open_blocks[start.index] = block
        return block

    def _join_midway(self, payload: _BlockDelta) -> BlockState:
        """Keep the prose of a block whose start was missed along with the turn's."""
        kind = payload.delta.type.removesuffix("_delta")
        if payload.index in self.blocks:
            self.blocks[payload.index].damaged = True
        if self.started or self._strict or kind not in ("text", "thinking"):
            raise InvalidStreamEvent(f"A delta came for block {payload.index}, which is not open.")
        return self._start_block(_BlockStart(payload.index, {"type": kind}))

    def _add_detail(self, block: BlockState, event: Event) -> None:
        delta = event.json()["delta"]
        if block.delta_type is not None and delta["type"] in wire.DELTA_FIELDS:
            raise ValueError("The delta is for another type of block.")
        block.add_detail(delta)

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
        self.error = ErrorInfo(str(error.get("type") or "error"), str(error.get("message") or ""))
        self._revise_usage(payload.get("usage"))

    def _revise_usage(self, counts: object) -> None:
        if isinstance(counts, dict):
            given = {n: counts[n] for n in Usage.__struct_fields__ if type(counts.get(n)) is int}
            self.usage = msgspec.structs.replace(self.usage, **given)

    def _skip(self, event: Event, why: str) -> None:
        self.skipped += 1
        if self.skipped <= self._logged_skips:
            logger.warning("Skipped a %.64r event: %s.", event.event, why)
