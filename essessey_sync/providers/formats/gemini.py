"""Reading Google's generateContent API."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from essessey_sync.core.jsontext import encode
from essessey_sync.message.parsed import Usage
from essessey_sync.message.wire import CUT_OFF
from essessey_sync.providers.fields import Json, mapping, mappings, only, required, string
from essessey_sync.providers.finish_reasons import stop_reason_for
from essessey_sync.providers.formats.gemini_paths import PathArguments
from essessey_sync.providers.round_writer import Call, RoundWriter
from essessey_sync.providers.translator import Translator, argument_text, count, inclusive_usage

NAME = "gemini"

_SOURCES = {"groundingMetadata": "grounding_metadata", "citationMetadata": "citation_metadata"}
_RAN_UNSEEN = "The SDK ran the tool itself, and did not report its result."
_RAN_AND_FAILED = "The SDK ran the tool itself, and it failed."  # Its own text is the exception's.


class GeminiTranslator(Translator):
    """The format has no end marker, and some models say STOP on every chunk: read to the end."""

    id_field = "responseId"
    model_field = "modelVersion"

    def __init__(self, writer: RoundWriter) -> None:
        super().__init__(writer)
        self._blocked = False
        self._streaming: tuple[Call, PathArguments] | None = None
        self._sources: dict[bytes, Json] = {}  # By their JSON, as chunks repeat them.
        self._response_id: object = None
        self._history_length = 0
        self._earlier_usage = Usage()  # Of the requests that the SDK made before this one.

    @staticmethod
    def recognises(payload: Json) -> bool:
        return bool(_fields(payload).keys() & {"candidates", "promptFeedback", "usageMetadata"})

    def feed(self, payload: Json) -> None:
        payload = _fields(payload)
        self.identify(payload)
        if payload.get("candidates"):
            self._follow_sdk(payload)
        self._usage(_fields(payload.get("usageMetadata")))
        if reason := _reason(_fields(payload.get("promptFeedback")).get("blockReason")):
            self.provider_stop, self._blocked = reason, True
        for candidate in map(_fields, mappings(payload.get("candidates"))):
            if not candidate.get("index"):
                self._candidate(candidate)

    def finished(self, *, done: bool, torn: bool) -> bool:
        return self.provider_stop is not None and not torn

    def conclude(self) -> str:
        reason = "refusal" if self._blocked else stop_reason_for(self.provider_stop, CUT_OFF)
        self._end_call(whole=reason == "end_turn")
        for source in self._sources.values():
            self.writer.cite(source)
        return reason

    def _follow_sdk(self, payload: Json) -> None:
        """Given Python functions as tools, the SDK runs them and asks again in the same stream."""
        history = mappings(payload.get("automaticFunctionCallingHistory"))
        earlier_id, self._response_id = self._response_id, payload.get("responseId")
        if len(history) > self._history_length:
            self._history_length = len(history)
            parts = map(_fields, mappings(history[-1].get("parts")))
            self._answer_calls([_fields(part.get("functionResponse")) for part in parts])
        elif self.provider_stop and earlier_id and self._response_id not in (None, earlier_id):
            self._answer_calls([])  # A chat of the SDK's, for one, puts no history in its chunks.

    def _answer_calls(self, responses: list[Json]) -> None:
        if not self.writer.calls:
            return
        self._end_call(whole=True)
        calls = [call for call in self.writer.calls if call.name and not call.held]
        self.writer.next_round("tool_use")
        self.provider_stop, self._earlier_usage = None, self.writer.usage
        newest_first = responses[::-1]
        for call in calls:
            if newest_first and newest_first[-1].get("name") == call.name:
                outcome = mapping(newest_first.pop().get("response"))
                failed = "error" in outcome
                result = _RAN_AND_FAILED if failed else outcome.get("result", outcome)
                self.writer.pub.tool_result(call.id, result, is_error=failed)
            else:
                self.writer.pub.tool_result(call.id, _RAN_UNSEEN)

    def _candidate(self, candidate: Json) -> None:
        for part in map(_fields, mappings(_fields(candidate.get("content")).get("parts"))):
            self._part(part, part.pop("thoughtSignature", None))
        for field, kind in _SOURCES.items():
            if found := _fields(candidate.get(field)):
                for source in (*_cited(found), {**found, "type": kind}):
                    self._sources[encode(source)] = source
        self.provider_stop = _reason(candidate.get("finishReason")) or self.provider_stop

    def _part(self, part: Json, signature: object) -> None:
        if "functionCall" in part:
            self._call(_fields(part["functionCall"]), signature)
            return
        own = next((key for key in part if _is_content(key, part[key])), None)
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
            prose.write(string(part.get("text")))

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
        for piece in map(_fields, mappings(fields.get("partialArgs"))):
            path = required(piece, "jsonPath")
            arguments.add(path, _value(piece), bool(piece.get("willContinue")))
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
        if counted:
            self.writer.usage = self._earlier_usage + counted


def _fields(message: object) -> Json:
    """Return the fields that are set, in the wire's spelling. The SDK's dumps use snake_case."""
    return {_camel(key): value for key, value in mapping(message).items() if value is not None}


@lru_cache(maxsize=512)
def _camel(key: object) -> str:
    return re.sub(r"_([a-z])", lambda found: found[1].upper(), str(key))


def _is_content(field: str, value: object) -> bool:
    return isinstance(value, dict) and not field.endswith(("Metadata", "Resolution"))


def _cited(metadata: Json) -> Iterator[Json]:
    """Yield each source in the shape that the other formats' citations have."""
    chunks = mappings(metadata.get("groundingChunks"))
    found = [source for chunk in chunks for source in chunk.values() if isinstance(source, dict)]
    found += mappings(metadata.get("citations") or metadata.get("citationSources"))
    for source in map(_fields, found):
        if url := source.get("uri") or source.get("sourceUri"):
            yield {"type": "url_citation", "url": url, **only(source, "title")}
        elif title := source.get("title") or source.get("fileSearchStore"):
            yield {"type": "file_citation", "title": title}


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
