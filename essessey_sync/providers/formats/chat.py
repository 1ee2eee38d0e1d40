"""OpenAI's Chat Completions API, and every host that imitates it."""

from typing import Any

from essessey_sync.message.parsed import ContentBlock, Execution, ParsedStream
from essessey_sync.message.wire import CUT_OFF
from essessey_sync.providers.formats.chat_calls import CallRouter
from essessey_sync.providers.formats.chat_reasoning import Reasoning, write_content
from essessey_sync.providers.history import exchanges, kept
from essessey_sync.providers.round_writer import RoundWriter
from essessey_sync.providers.translator import Json, Translator, count, inclusive_usage
from essessey_sync.providers.upstream import FINISHED_RESPONSE, NotAStream

NAME = "openai-chat"

STOP_REASONS = {
    **dict.fromkeys(("length", "max_tokens", "model_length", "max_output_tokens"), "max_tokens"),
    "model_context_window_exceeded": "max_tokens",
    **dict.fromkeys(("content_filter", "refusal", "safety", "recitation", "sensitive"), "refusal"),
    **dict.fromkeys(("error", "abort", "cancelled", "network_error"), CUT_OFF),
    **dict.fromkeys(("insufficient_system_resource", "malformed_function_call"), CUT_OFF),
    "stop_sequence": "stop_sequence",
    "pause_turn": "pause_turn",
}
"""The finish reasons that are not a normal end. Gateways pass on those of other formats."""


class ChatTranslator(Translator):
    def __init__(self, writer: RoundWriter) -> None:
        super().__init__(writer)
        self._router = CallRouter(writer)
        self._reasoning = Reasoning(writer)
        self._refused = False
        self._sources: Any = None

    @staticmethod
    def recognises(payload: Json) -> bool:
        return "choices" in payload or payload.get("object") == "chat.completion.chunk"

    def feed(self, payload: Json) -> None:
        if not self.model:
            self.identify(payload)
        for choice in payload.get("choices") or ():
            if not choice.get("index"):
                self._choice(choice)
        if "x_groq" in payload:
            self._usage((payload["x_groq"] or {}).get("usage"))
            self.error = (payload["x_groq"] or {}).get("error") or self.error
        if usage := payload.get("usage"):
            self._usage(usage)
        if "citations" in payload:  # Repeated on every chunk.
            self._sources = payload["citations"] or self._sources

    def finished(self, *, done: bool, torn: bool) -> bool:
        return done or self.provider_stop is not None

    def conclude(self) -> str:
        self._reasoning.conclude()
        for url in self._sources if isinstance(self._sources, list) else ():
            self.writer.cite({"type": "url_citation", "url": url})
        usual = "refusal" if self._refused else "end_turn"
        return STOP_REASONS.get((self.provider_stop or "").lower(), usual)

    def _choice(self, choice: Json) -> None:
        if delta := choice.get("delta"):
            content = delta.get("content")
            if len(delta) == 1 and type(content) is str and content:
                self.writer.prose("text").write(content)
            else:
                self._delta(delta)
        elif delta is None:
            if choice.get("message") and not self.writer.indexes:
                raise NotAStream(FINISHED_RESPONSE)
            write_content(self.writer, choice.get("text"))  # The older Completions API.
        if reason := choice.get("finish_reason"):
            if reason != "null" and not self._ended_badly():
                self.provider_stop = str(reason)
            self._usage(choice.get("usage"))
        if "error" in choice:
            self.error = choice["error"] or None

    def _ended_badly(self) -> bool:
        """A closing chunk that says `stop` does not undo `length`."""
        return (self.provider_stop or "").lower() in STOP_REASONS

    def _delta(self, delta: Json) -> None:
        self._reasoning.feed(delta)
        write_content(self.writer, delta.get("content"))
        if refusal := delta.get("refusal"):
            self._refused = True
            write_content(self.writer, refusal)
        for note in delta.get("annotations") or ():
            self.writer.cite({"type": note["type"], **note.get(note["type"], note)})
        for call in delta.get("tool_calls") or ():
            self._call(call)
        if function := delta.get("function_call"):
            self._call({"function": function})

    def _call(self, delta: Json) -> None:
        function = delta.get("function") or {}
        name, arguments = function.get("name"), function.get("arguments")
        signature = {"extra_content": delta["extra_content"]} if "extra_content" in delta else {}
        self._router.feed(delta.get("index"), delta.get("id"), name, arguments, **signature)

    def _usage(self, usage: Json | None) -> None:
        if not usage:
            return
        details = usage.get("prompt_tokens_details")
        counted = inclusive_usage(
            count(usage, "prompt_tokens", "input_tokens"),
            count(usage, "completion_tokens", "output_tokens"),
            count(usage, "total_tokens"),
            count(details, "cached_tokens")
            or count(usage, "prompt_cache_hit_tokens", "cached_tokens", "cache_read_input_tokens"),
            count(details, "cache_write_tokens") or count(usage, "cache_creation_input_tokens"),
        )
        self.writer.usage = counted or self.writer.usage


def to_messages(parsed: ParsedStream) -> list[Json]:
    messages: list[Json] = []
    uses_tools = bool(parsed.tool_calls)
    for blocks, results in exchanges(parsed):
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        if not (text or results):
            continue
        message: Json = {"role": "assistant", "content": text or None}
        for block in blocks:
            own = kept(block, NAME)
            message |= own.get("message", {})
            # The hosts that use these fields require them back, but only in a turn with tools.
            if uses_tools and (field := own.get("field")):
                message[field] = message.get(field, "") + block["thinking"]
            if block["type"] == "tool_use":
                message.setdefault("tool_calls", []).append(_call(block, results[block["id"]]))
        messages.append(message)
        messages += (
            {"role": "tool", "tool_call_id": id, "content": done.result}
            for id, done in results.items()
        )
    return messages


def _call(block: ContentBlock, done: Execution) -> Json:
    function = {"name": done.call.name, "arguments": done.call.arguments}
    call = {"id": done.call.id, "type": "function", "function": function}
    extra = kept(block, NAME).get("extra_content")
    return call | {"extra_content": extra} if extra else call
