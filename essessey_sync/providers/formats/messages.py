"""Anthropic's Messages API."""

import re
import zlib

import msgspec

from essessey_sync.message import wire
from essessey_sync.message.parsed import ContentBlock, Execution, ParsedStream, Usage
from essessey_sync.providers.history import append_merged, exchanges, without
from essessey_sync.providers.round_writer import PROVIDER, Part, RoundWriter
from essessey_sync.providers.translator import Json, Translator, count

NAME = "anthropic"

_EVENTS = wire.PROTOCOL_NAMES - {wire.PING, wire.ERROR}
_STOP_REASONS = {
    **{reason: reason for reason in wire.STOP_REASONS},
    "model_context_window_exceeded": "max_tokens",
    "compaction": "pause_turn",
    **dict.fromkeys(("cancelled", "error", "server_timeout"), wire.CUT_OFF),
    "schema_enforcement_failed": wire.CUT_OFF,
}
_PROSE_DELTAS = {"text_delta": "text", "thinking_delta": "thinking"}
_not_in_ids = re.compile(r"[^a-zA-Z0-9_-]")


class MessagesTranslator(Translator):
    def __init__(self, writer: RoundWriter) -> None:
        super().__init__(writer)
        self._open: dict[object, Part] = {}  # By the provider's index.

    @staticmethod
    def recognises(payload: Json) -> bool:
        return str(payload.get("type")) in _EVENTS

    def feed(self, payload: Json) -> None:
        match payload.get("type"):
            case wire.BLOCK_DELTA:
                self._delta(payload.get("index"), payload["delta"])
            case wire.BLOCK_START:
                self._stop(payload.get("index"))
                self._open[payload.get("index")] = self._start(payload["content_block"])
            case wire.BLOCK_STOP:
                self._stop(payload.get("index"))
            case wire.MESSAGE_START:
                message = payload["message"]
                self.identify(message)
                self._update(message, message.get("usage"))
                for block in message.get("content") or ():  # A call made from code comes whole.
                    self._start(block).close()
            case wire.MESSAGE_DELTA:
                self._update(payload.get("delta") or {}, payload.get("usage"))
            case wire.MESSAGE_STOP:
                self.ended = True

    def conclude(self) -> str:
        return _STOP_REASONS.get(self.provider_stop or "", "end_turn")

    def _start(self, block: ContentBlock) -> Part:
        kind = block["type"]
        if not isinstance(kind, str):
            raise TypeError("A block's type is a string.")
        if kind == "tool_use":
            call = self.writer.call(block.get("id"), block)
            call.announce(block.get("name"))
            return call
        if kind in ("text", "thinking"):
            part = self.writer.part(without(block, kind))
            part.write(block.get(kind) or "")
            if block.get("signature") or block.get("citations"):
                part.begin()
            return part
        if kind == "tool_result":  # In our own wire, when one server relays another.
            ids = {call.given_id: call.id for call in self.writer.calls}
            block = block | {"tool_use_id": ids[block["tool_use_id"]]}
        part = self.writer.part(block)
        part.begin()
        return part

    def _delta(self, index: object, delta: Json) -> None:
        kind = delta["type"]
        part = self._open.get(index)
        if prose := _PROSE_DELTAS.get(kind):
            if part is None or part.start["type"] != prose:  # Its start was skipped or not sent.
                part = self.writer.prose(prose)
            part.write(delta[prose] if prose in delta else delta["text"])
        elif part is None or not isinstance(kind, str):
            raise LookupError("The delta is for no open block.")
        elif kind == "input_json_delta" and part.start["type"] == "tool_use":
            part.write(delta["partial_json"])
        else:
            part.begin().delta(delta)

    def _stop(self, index: object) -> None:
        if part := self._open.pop(index, None):
            part.close()

    def _update(self, message: Json, usage: Json | None) -> None:
        if message.get("stop_reason"):
            self.provider_stop = str(message["stop_reason"])
            sequence = message.get("stop_sequence")
            self.stop_sequence = sequence if isinstance(sequence, str) else None
        if usage:  # Totals so far, where a null means no change.
            names = (name for name in Usage.__struct_fields__ if usage.get(name) is not None)
            revised = {name: count(usage, name) for name in names}
            self.writer.usage = msgspec.structs.replace(self.writer.usage, **revised)


def to_messages(parsed: ParsedStream) -> list[Json]:
    messages: list[Json] = []
    unusable = _unusable(parsed)
    for blocks, results in exchanges(parsed):
        content: list[Json] = []
        for block in blocks:
            if block["type"] == "text":
                _add_text(content, block)
            elif block["type"] == "tool_use":
                call = results[block["id"]].call
                fields = {"id": _legal_id(call.id), "name": call.name, "input": call.input}
                content.append(without(block, PROVIDER) | fields)
            elif id(block) not in unusable:
                content.append(block)
        while content and content[-1]["type"] in ("thinking", "redacted_thinking"):
            content.pop()  # A message may not end in thinking.
        append_merged(messages, "assistant", "content", content)
        append_merged(messages, "user", "content", [_result(done) for done in results.values()])
    return messages


def _unusable(parsed: ParsedStream) -> set[int]:
    """Return the `id()` of each block that is foreign, unsigned or incomplete."""
    answered = [block.get("tool_use_id") for block in parsed.blocks]
    resumable = parsed.stop_reason in ("pause_turn", "tool_use")

    def usable(position: int, block: ContentBlock) -> bool:
        if PROVIDER in block:
            return False
        if block["type"] == "thinking":
            return bool(block.get("signature"))
        if block["type"].endswith("_tool_use"):
            return block.get("id") in answered or (resumable and isinstance(block["input"], dict))
        return position not in parsed.unfinished_blocks

    return {id(block) for at, block in enumerate(parsed.blocks) if not usable(at, block)}


def _add_text(content: list[Json], block: ContentBlock) -> None:
    text = block["text"]
    if text.strip():
        citations = block.get("citations")
        own = list(filter(_is_own_citation, citations)) if isinstance(citations, list) else []
        content.append({"type": "text", "text": text} | ({"citations": own} if own else {}))
    elif content and content[-1]["type"] == "text":  # A blank block is rejected.
        content[-1]["text"] += text


def _is_own_citation(citation: object) -> bool:
    return isinstance(citation, dict) and str(citation.get("type")).endswith("_location")


def _result(done: Execution) -> Json:
    result: Json = {"type": "tool_result", "tool_use_id": _legal_id(done.call.id)}
    if done.is_error:
        return result | {"content": done.result or "Error", "is_error": True}
    return result | {"content": done.result}


def _legal_id(id: str) -> str:
    """Respell another host's id, such as `functions.add:0`, and keep it distinct."""
    legal = _not_in_ids.sub("_", id)
    return id if legal == id else f"{legal}_{zlib.crc32(id.encode()):x}"
