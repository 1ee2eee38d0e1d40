"""Reading OpenAI's Chat Completions API, and every host that imitates it."""

import json

from essessey_sync.providers.failures import FINISHED_RESPONSE, NotAStream
from essessey_sync.providers.fields import Json, key, mapping, mappings, only, string
from essessey_sync.providers.finish_reasons import is_normal, stop_reason_for
from essessey_sync.providers.formats.chat_calls import CallRouter
from essessey_sync.providers.formats.chat_extras import Extras
from essessey_sync.providers.formats.chat_reasoning import Reasoning, write_content
from essessey_sync.providers.round_writer import Call, RoundWriter
from essessey_sync.providers.shortcuts import ChatText, Shortcut
from essessey_sync.providers.translator import Translator, count, inclusive_usage

NAME = "openai-chat"

_LITELLM_FIELDS = "provider_specific_fields"
CALL_SIGNATURES = ("extra_content", _LITELLM_FIELDS)
"""The fields of a call in which Gemini's signature comes, directly or through LiteLLM."""


class ChatTranslator(Translator):
    def __init__(self, writer: RoundWriter) -> None:
        super().__init__(writer)
        self._router = CallRouter(writer)
        self._reasoning = Reasoning(writer)
        self._extras = Extras(writer)
        self._custom_calls: dict[object, Call] = {}  # By index.
        self._refused = False
        self._sources: object = None

    @staticmethod
    def recognises(payload: Json) -> bool:
        return "choices" in payload or payload.get("object") == "chat.completion.chunk"

    def feed(self, payload: Json) -> None:
        if not self.model:
            self.identify(payload)
            self.writer.model = self.model
        for choice in mappings(payload.get("choices")):
            if not choice.get("index"):
                self._choice(choice)
        if "x_groq" in payload:
            groq = mapping(payload["x_groq"])
            self._usage(groq.get("usage"))
            self.error = groq.get("error") or self.error
        if usage := payload.get("usage"):
            self._usage(usage)
        if "citations" in payload or "search_results" in payload:  # Repeated on every chunk.
            found = payload.get("search_results") or payload.get("citations")
            self._sources = found or self._sources

    def shortcut(self) -> Shortcut | None:
        block = self.writer.running_text()
        return ChatText(block) if block and self.model else None

    def finished(self, *, done: bool, torn: bool) -> bool:
        return done or self.provider_stop is not None

    def conclude(self) -> str:
        for call in self._custom_calls.values():
            call.write('"}')
        self._reasoning.conclude()
        for source in self._sources if isinstance(self._sources, list) else ():
            fields = source if isinstance(source, dict) else {"url": source}
            self.writer.cite({**fields, "type": "url_citation"})
        self._extras.conclude()
        refused = self._refused and is_normal(self.provider_stop)
        return "refusal" if refused else stop_reason_for(self.provider_stop)

    def _choice(self, choice: Json) -> None:
        if delta := choice.get("delta"):
            alone = type(delta) is dict and len(delta) == 1
            if alone and type(content := delta.get("content")) is str:
                self.writer.write_text(content)
            elif alone and "tool_calls" in delta:
                self._calls(delta["tool_calls"])
            else:
                self._delta(mapping(delta))
        elif delta is None:
            if choice.get("message") and not self.writer.indexes:
                raise NotAStream(FINISHED_RESPONSE)
            write_content(self.writer, choice.get("text"))  # The older Completions API.
        if choice.get("finish_reason"):
            self._finish(choice)
        if "error" in choice:
            self.error = choice["error"] or None

    def _finish(self, choice: Json) -> None:
        reason = str(choice["finish_reason"])
        # A gateway may say `stop` where the model's own reason is a failure.
        native = str((mapping(choice.get(_LITELLM_FIELDS)) | choice).get("native_finish_reason"))
        if is_normal(reason) and not is_normal(native) and native.lower() != "stop_sequence":
            reason = native
        if reason != "null" and is_normal(self.provider_stop):  # `stop` does not undo `length`.
            self.provider_stop = reason
        self._usage(choice.get("usage"))

    def _delta(self, delta: Json) -> None:
        if delta.get(_LITELLM_FIELDS):
            given = {name: v for name, v in delta.items() if v and name != _LITELLM_FIELDS}
            delta = mapping(delta[_LITELLM_FIELDS]) | given
        self._reasoning.feed(delta)
        if content := delta.get("content"):
            write_content(self.writer, content)
        if refusal := delta.get("refusal"):
            self._refused = True
            write_content(self.writer, refusal)
        self._extras.feed(delta)
        self._calls(delta.get("tool_calls"))
        if function := delta.get("function_call"):
            self._calls([{"function": function}])

    def _calls(self, deltas: object) -> None:
        for delta in mappings(deltas):
            index, id = key(delta.get("index")), key(delta.get("id"))
            if custom := delta.get("custom"):
                self._custom_call(index, id, mapping(custom))
                continue
            function = mapping(delta.get("function"))
            name, arguments = string(function.get("name")), function.get("arguments")
            kept = {} if delta.keys().isdisjoint(CALL_SIGNATURES) else only(delta, *CALL_SIGNATURES)
            self._router.feed(index, id, name, arguments, **kept)

    def _custom_call(self, index: object, id: object, custom: Json) -> None:
        """A custom tool takes free text, which becomes the argument `input`."""
        call = self._custom_calls.get(index)
        if call is None or (id and str(id) != call.given_id):
            if call is not None:
                call.write('"}')
            call = self._custom_calls[index] = self.writer.call(id)
            call.keep(custom=True)
            call.write('{"input":"')
        call.announce(string(custom.get("name")))
        call.write(json.dumps(string(custom.get("input")))[1:-1])

    def _usage(self, usage: object) -> None:
        if not (usage := mapping(usage)):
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
