"""Reading Anthropic's Messages API."""

import msgspec

from essessey_sync.message import wire
from essessey_sync.message.parsed import ContentBlock, Usage
from essessey_sync.providers.fields import (
    Json,
    MalformedFrame,
    key,
    mapping,
    mappings,
    required,
    string,
    without,
)
from essessey_sync.providers.finish_reasons import stop_reason_for
from essessey_sync.providers.round_writer import PROVIDER, Call, Part, RoundWriter
from essessey_sync.providers.shortcuts import MessagesProse, Shortcut
from essessey_sync.providers.translator import Translator, count

NAME = "anthropic"

_EVENTS = wire.PROTOCOL_NAMES - {wire.PING, wire.ERROR}
_PROSE_DELTAS = {"text_delta": "text", "thinking_delta": "thinking"}
_KNOWN_BLOCKS = ("redacted_thinking", "compaction", "fallback", "container_upload")


def is_known_block(kind: str) -> bool:
    """Whether the type alone says that a block is Anthropic's. Newer ones are marked as such."""
    return kind in _KNOWN_BLOCKS or kind.endswith(("tool_use", "tool_result"))


class MessagesTranslator(Translator):
    def __init__(self, writer: RoundWriter) -> None:
        super().__init__(writer)
        self._open: dict[object, Part] = {}  # By the provider's index.
        self._unanswered: dict[str, Call] = {}  # By the provider's id.
        self._container: Json = {}
        self._our_own = False  # One server relays another's wire.

    @staticmethod
    def recognises(payload: Json) -> bool:
        return str(payload.get("type")) in _EVENTS

    def feed(self, payload: Json) -> None:
        index, delta = payload.get("index"), payload.get("delta")
        if type(index) is not int or type(delta) is not dict:  # Spares two calls for each token.
            index, delta = key(index), mapping(delta)
        match payload.get("type"):
            case wire.BLOCK_DELTA:
                self._delta(self._open.get(index), delta)
            case wire.BLOCK_START:
                self._stop(index)
                self._open[index] = self._start(mapping(payload.get("content_block")))
            case wire.BLOCK_STOP:
                self._stop(index, incomplete=payload.get("incomplete") is True)
            case wire.MESSAGE_START:
                message = mapping(payload.get("message"))
                self._our_own = "stream_id" in message
                self.identify(message)
                self._update(message, message.get("usage"))
                for block in mappings(message.get("content")):  # A call made from code is whole.
                    self._start(block).close()
            case wire.MESSAGE_DELTA:
                self._update(delta, payload.get("usage"))
            case wire.MESSAGE_STOP:
                self.ended = True

    def shortcut(self) -> Shortcut | None:
        index, part = next(reversed(self._open.items()), (None, None))
        if part is None or part.block is None or part.start["type"] not in ("text", "thinking"):
            return None
        return MessagesProse(part.block, (index, part.start["type"]))

    def conclude(self) -> str:
        if self._container:
            self.writer.pass_through({**self._container, "type": "container"}, withheld=True)
        return stop_reason_for(self.provider_stop)

    def _start(self, block: ContentBlock) -> Part:
        kind = required(block, "type")
        if kind == "tool_use":
            call = self.writer.call(key(block.get("id")), block)
            call.announce(block.get("name"))
            self._unanswered[call.given_id] = call
            return call
        if kind in ("text", "thinking"):
            part = self.writer.part(without(block, kind))
            part.write(string(block.get(kind)))
            if block.get("signature") or block.get("citations"):
                part.begin()
            return part
        if kind == "tool_result":  # Only in our own wire.
            asked = self._unanswered.pop(required(block, "tool_use_id"), None)
            if asked is None or not self.writer.pub.has_tool_call(asked.id):
                raise MalformedFrame("The result is for no call that is waiting.")
            block = block | {"tool_use_id": asked.id}
        elif kind == "fallback":
            self._fall_back(block)
        part = self.writer.part(block)
        if not (is_known_block(kind) or self._our_own or PROVIDER in block):
            part.keep(format=NAME)
        part.begin()
        return part

    def _fall_back(self, block: ContentBlock) -> None:
        """The model declined and another takes over, so its calls must not run."""
        self.model = string(mapping(block.get("to")).get("model")) or self.model
        if self.writer.calls:
            self.writer.next_round("refusal")
            self._open.clear()

    def _delta(self, part: Part | None, delta: Json) -> None:
        kind = delta.get("type")
        if type(kind) is not str:
            raise MalformedFrame("The delta has no type.")
        if prose := _PROSE_DELTAS.get(kind):
            if part is None or part.start["type"] != prose:  # Its start was skipped or not sent.
                part = self.writer.prose(prose)
            text = delta.get(prose)
            part.write(text if type(text) is str else required(delta, "text"))
        elif part is None:
            raise MalformedFrame("The delta is for no open block.")
        elif kind == "input_json_delta" and type(part) is Call:
            part.write(required(delta, "partial_json"))
        elif kind in wire.DELTA_FIELDS:
            if kind != wire.content_delta_type(part.start):
                raise MalformedFrame("The delta is for another type of block.")
            part.write(required(delta, wire.DELTA_FIELDS[kind][0]))
        else:
            if kind == "signature_delta":
                required(delta, "signature")
            elif kind == "citations_delta" and not mapping(delta.get("citation")):
                raise MalformedFrame("The delta has no citation.")
            part.begin().delta(delta)

    def _stop(self, index: object, *, incomplete: bool = False) -> None:
        if part := self._open.pop(index, None):
            if isinstance(part, Call):
                part.lost |= incomplete
            else:
                part.keep(withheld=incomplete)
            part.close()

    def _update(self, message: Json, usage: object) -> None:
        if message.get("stop_reason"):
            self.provider_stop = str(message["stop_reason"])
            sequence = message.get("stop_sequence")
            self.stop_sequence = sequence if isinstance(sequence, str) else None
        self._container = mapping(message.get("container")) or self._container
        totals = mapping(usage)
        # The totals leave out compaction, advisors and a model that declined.
        if iterations := mappings(totals.get("iterations")):
            self.writer.usage = sum((_revised(Usage(), each) for each in iterations), Usage())
        else:
            self.writer.usage = _revised(self.writer.usage, totals)


def _revised(usage: Usage, totals: Json) -> Usage:
    """Apply the totals so far, where a null means no change."""
    names = (name for name in Usage.__struct_fields__ if totals.get(name) is not None)
    return msgspec.structs.replace(usage, **{name: count(totals, name) for name in names})
