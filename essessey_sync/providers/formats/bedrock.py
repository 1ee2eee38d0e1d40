"""Reading Amazon Bedrock's Converse API, as boto3's `converse_stream()` yields it."""

from essessey_sync.message.parsed import Usage
from essessey_sync.message.wire import CUT_OFF
from essessey_sync.providers.fields import (
    Json,
    MalformedFrame,
    blob,
    key,
    mapping,
    mappings,
    only,
    string,
)
from essessey_sync.providers.finish_reasons import stop_reason_for
from essessey_sync.providers.round_writer import Part, RoundWriter
from essessey_sync.providers.translator import Translator, argument_text, count

NAME = "bedrock"

_EVENTS = {"messageStart", "contentBlockStart", "contentBlockDelta", "messageStop"}
_FAILURES = {
    *("internalServerException", "modelStreamErrorException", "validationException"),
    *("throttlingException", "serviceUnavailableException"),
}


class BedrockTranslator(Translator):
    """Text and reasoning have no start event, and usage follows `messageStop`: read to the end."""

    def __init__(self, writer: RoundWriter) -> None:
        super().__init__(writer)
        self._calls: dict[object, Part] = {}  # By the provider's index, as is the next.
        self._gathering: dict[object, Json] = {}  # Blocks that are published at their stop.

    @staticmethod
    def recognises(payload: Json) -> bool:
        return not (_EVENTS.isdisjoint(payload) and _FAILURES.isdisjoint(payload))

    def feed(self, payload: Json) -> None:
        for name, value in payload.items():
            if name == "contentBlockDelta":
                self._delta(_index(value), mapping(mapping(value).get("delta")))
            elif name == "contentBlockStart":
                self._start(_index(value), mapping(mapping(value).get("start")))
            elif name == "contentBlockStop":
                self._stop(_index(value))
            elif name == "messageStop":
                self._finish(mapping(value))
            elif name == "metadata":
                self._usage(mapping(value).get("usage"))
            elif name in _FAILURES:
                self.error = {**mapping(value), "type": name}

    def conclude(self) -> str:
        for index in list(self._gathering):
            self._stop(index)
        return stop_reason_for(self.provider_stop, unfamiliar=CUT_OFF)

    def _start(self, index: object, start: Json) -> None:
        self._stop(index)
        if use := mapping(start.get("toolUse")):
            id, name = string(use.get("toolUseId")), string(use.get("name"))
            if use.get("type") == "server_tool_use":
                block = {"type": "server_tool_use", "id": id, "name": name, "input": {}}
                part = self._calls[index] = self.writer.part(block)
                part.keep(format=NAME)
                part.begin()
            else:
                call = self._calls[index] = self.writer.call(id)
                call.announce(name)
        elif result := mapping(start.get("toolResult")):
            self._gathering[index] = {
                "type": "server_tool_result",
                "tool_use_id": string(result.get("toolUseId")),
                "content": [],
                **only(result, "status"),
                **({"kind": result["type"]} if result.get("type") else {}),
            }
        elif image := mapping(start.get("image")):
            self._gathering[index] = {**image, "type": "image", "data": bytearray()}

    def _delta(self, index: object, delta: Json) -> None:
        if "text" in delta:
            self.writer.write_text(string(delta["text"]))
        elif "toolUse" in delta:
            if index not in self._calls:
                raise MalformedFrame("The delta is for no open call.")
            self._calls[index].write(argument_text(mapping(delta["toolUse"]).get("input")))
        elif "reasoningContent" in delta:
            self._reason(index, mapping(delta["reasoningContent"]))
        elif "citation" in delta:
            citation = mapping(delta["citation"])
            url = only(mapping(mapping(citation.get("location")).get("web")), "url")
            kind = "url_citation" if url else "document_citation"
            self.writer.cite({**citation, **url, "type": kind})
        elif "toolResult" in delta:
            self._gathered(index, "server_tool_result")["content"] += mappings(delta["toolResult"])
        elif "image" in delta:
            fields, block = mapping(delta["image"]), self._gathered(index, "image")
            source = mapping(fields.get("source"))
            block["data"] += blob(source.get("bytes"))
            block |= only(source, "s3Location") | only(fields, "error")

    def _reason(self, index: object, reasoning: Json) -> None:
        if redacted := reasoning.get("redactedContent"):
            self._gathering.setdefault(index, {"type": "redacted_thinking", "data": bytearray()})
            self._gathered(index, "redacted_thinking")["data"] += blob(redacted)
        if text := string(reasoning.get("text")):
            self.writer.prose("thinking").write(text)
        if signature := string(reasoning.get("signature")):
            part = self.writer.prose("thinking")
            part.keep(signature=part.kept.get("signature", "") + signature)
            part.begin()

    def _gathered(self, index: object, kind: str) -> Json:
        block = self._gathering.get(index)
        if block is None or block["type"] != kind:
            raise MalformedFrame("The delta is for no open block of its type.")
        return block

    def _stop(self, index: object) -> None:
        self.writer.flush_text()
        self.writer.end_prose()
        if call := self._calls.pop(index, None):
            call.close()
        if block := self._gathering.pop(index, None):
            self.writer.pass_through(block)

    def _finish(self, fields: Json) -> None:
        self.provider_stop = string(fields.get("stopReason")) or None
        more = fields.get("additionalModelResponseFields")
        if isinstance(more, dict) and isinstance(more.get("stop_sequence"), str):
            self.stop_sequence = more["stop_sequence"]

    def _usage(self, usage: object) -> None:
        names = "inputTokens", "outputTokens", "cacheReadInputTokens", "cacheWriteInputTokens"
        self.writer.usage = Usage(*(count(usage, name) for name in names)) or self.writer.usage


def _index(event: object) -> object:
    return key(mapping(event).get("contentBlockIndex"))
