"""Google's generateContent API."""

import re
from functools import lru_cache
from typing import Any

from essessey_sync.message.parsed import ContentBlock, Execution, ParsedStream
from essessey_sync.message.wire import CUT_OFF
from essessey_sync.providers.formats.gemini_paths import PathArguments
from essessey_sync.providers.history import append_merged, exchanges, kept, without
from essessey_sync.providers.round_writer import PROVIDER, Call, RoundWriter, parse_json
from essessey_sync.providers.translator import (
    Json,
    Translator,
    argument_text,
    count,
    inclusive_usage,
)

NAME = "gemini"

_REFUSALS = (
    *("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "ESCALATION"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION", "MODEL_ARMOR"),
)
# Any other reason, such as MALFORMED_FUNCTION_CALL, is a failure.
_STOP_REASONS = dict.fromkeys(_REFUSALS, "refusal") | {
    "STOP": "end_turn",
    "MAX_TOKENS": "max_tokens",
}
_SOURCES = {"groundingMetadata": "grounding_metadata", "citationMetadata": "citation_metadata"}


class GeminiTranslator(Translator):
    """The format has no end marker, and some models say STOP on every chunk: read to the end."""

    id_field = "responseId"
    model_field = "modelVersion"

    def __init__(self, writer: RoundWriter) -> None:
        super().__init__(writer)
        self._blocked = False
        self._streaming: tuple[Call, PathArguments] | None = None
        self._sources: list[Json] = []

    @staticmethod
    def recognises(payload: Json) -> bool:
        return bool(_fields(payload).keys() & {"candidates", "promptFeedback", "usageMetadata"})

    def feed(self, payload: Json) -> None:
        payload = _fields(payload)
        self.identify(payload)
        self._usage(_fields(payload.get("usageMetadata")))
        if reason := _reason(_fields(payload.get("promptFeedback")).get("blockReason")):
            self.provider_stop, self._blocked = reason, True
        for candidate in map(_fields, payload.get("candidates", ())):
            if not candidate.get("index"):
                self._candidate(candidate)

    def finished(self, *, done: bool, torn: bool) -> bool:
        return self.provider_stop is not None and not torn

    def conclude(self) -> str:
        reason = "refusal" if self._blocked else _STOP_REASONS.get(str(self.provider_stop), CUT_OFF)
        self._end_call(whole=reason == "end_turn")
        for source in self._sources:
            self.writer.cite(source)
        return reason

    def _candidate(self, candidate: Json) -> None:
        for part in map(_fields, _fields(candidate.get("content")).get("parts", ())):
            self._part(part, part.pop("thoughtSignature", None))
        for field, kind in _SOURCES.items():
            if found := _fields(candidate.get(field)):
                source = {"type": kind, **found}
                if source not in self._sources:
                    self._sources.append(source)
        self.provider_stop = _reason(candidate.get("finishReason")) or self.provider_stop

    def _part(self, part: Json, signature: object) -> None:
        if "functionCall" in part:
            self._call(_fields(part["functionCall"]), signature)
            return
        own = next((key for key in part if isinstance(part[key], dict)), None)
        if own and "text" not in part:  # Code execution, a server tool, an image.
            block = {**_fields(part[own]), "type": own}
            self.writer.pass_through(block, signature=signature, thought=part.get("thought"))
        elif part.get("text") or signature:
            kind = "thinking" if part.get("thought") else "text"
            if signature and self.writer.prose(kind).kept:
                self.writer.end_prose()  # A block holds one signature.
            prose = self.writer.prose(kind)
            if signature:
                prose.keep(signature=signature)
                prose.begin()
            prose.write(part.get("text", ""))

    def _call(self, fields: Json, signature: object) -> None:
        name = fields.get("name")
        if self._streaming and name and not self._continues(self._streaming[0], fields):
            self._end_call(whole=True)
        if self._streaming is None:
            if not (name or fields.get("partialArgs") or fields.get("args")):
                return
            call = self.writer.call(fields.get("id"))
            self._streaming = call, PathArguments(call.write)
        call, arguments = self._streaming
        call.keep(signature=signature, id=fields.get("id"))
        call.announce(name)
        if fields.get("args"):
            call.write(argument_text(fields["args"]))
        for piece in map(_fields, fields.get("partialArgs", ())):
            arguments.add(piece["jsonPath"], _value(piece), bool(piece.get("willContinue")))
        if not fields.get("willContinue") and not arguments.mid_string:
            self._end_call(whole=True)

    @staticmethod
    def _continues(call: Call, fields: Json) -> bool:
        """Whether a part that has a name only repeats it."""
        if fields.get("id"):
            return bool(fields["id"] == call.given_id)
        return fields["name"] == call.name and "partialArgs" in fields

    def _end_call(self, *, whole: bool) -> None:
        if self._streaming is not None:
            call, arguments = self._streaming
            self._streaming = None
            if whole:
                arguments.close()
            call.lost |= not whole
            call.close()

    def _usage(self, usage: Json) -> None:
        counted = inclusive_usage(
            count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount"),
            count(usage, "candidatesTokenCount") + count(usage, "thoughtsTokenCount"),
            count(usage, "totalTokenCount"),
            count(usage, "cachedContentTokenCount"),
        )
        self.writer.usage = counted or self.writer.usage


def _fields(message: Json | None) -> Json:
    """Return the fields that are set, in the wire's spelling. The SDK's dumps use snake_case."""
    return {_camel(key): value for key, value in (message or {}).items() if value is not None}


@lru_cache(maxsize=512)
def _camel(key: object) -> str:
    return re.sub(r"_([a-z])", lambda found: found[1].upper(), str(key))


def _reason(value: object) -> str | None:
    name = str(getattr(value, "value", value) or "")
    return None if not name or name.endswith("_UNSPECIFIED") else name


def _value(piece: Json) -> Any:
    if "numberValue" in piece:  # Always a double, even where the model wrote an integer.
        number = piece["numberValue"]
        return int(number) if isinstance(number, float) and number.is_integer() else number
    if "stringValue" in piece or piece.get("willContinue"):
        return piece.get("stringValue", "")
    return piece.get("boolValue")


def to_messages(parsed: ParsedStream) -> list[Json]:
    contents: list[Json] = []
    for blocks, results in exchanges(parsed):
        parts, responses = [], []
        for block in blocks:
            own = kept(block, NAME)
            signature = {"thoughtSignature": own["signature"]} if "signature" in own else {}
            if block["type"] == "tool_use":
                done = results[block["id"]]
                named = {"name": done.call.name} | ({"id": own["id"]} if "id" in own else {})
                parts.append({"functionCall": {**named, "args": done.call.input}, **signature})
                responses.append({"functionResponse": {**named, "response": _response(done)}})
            elif part := _said(block, own):
                parts.append(part | signature)
        append_merged(contents, "model", "parts", parts)
        append_merged(contents, "user", "parts", responses)
    return contents


def _said(block: ContentBlock, own: Json) -> Json | None:
    if block["type"] == "text":
        return {"text": block["text"]} if block["text"] or own else None
    if not own:
        return None
    if block["type"] == "thinking":
        return {"text": block["thinking"], "thought": True}
    thought = {"thought": True} if own.get("thought") else {}
    return {block["type"]: without(block, "type", PROVIDER), **thought}


def _response(done: Execution) -> Json:
    if done.is_error:
        return {"error": done.result}
    value = parse_json(done.result)
    return {"output": value if isinstance(value, dict | list) else done.result}
