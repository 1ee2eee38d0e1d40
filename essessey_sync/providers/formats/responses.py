"""Reading OpenAI's Responses API."""

from collections import defaultdict
from io import StringIO

from essessey_sync.providers.arguments import parse_json
from essessey_sync.providers.fields import (
    Json,
    key,
    mapping,
    mappings,
    only,
    required,
    string,
    without,
)
from essessey_sync.providers.finish_reasons import stop_reason_for
from essessey_sync.providers.formats.chat_reasoning import readable
from essessey_sync.providers.round_writer import Call, Part, RoundWriter
from essessey_sync.providers.shortcuts import ResponsesText, Shortcut
from essessey_sync.providers.translator import Translator, argument_text, count, inclusive_usage

NAME = "openai-responses"

# The item that each kind of `response.<kind>.delta` and `.done` belongs to.
_STREAMED = {
    "output_text": "message",
    "refusal": "message",
    "reasoning_summary_text": "reasoning",
    "reasoning_text": "reasoning",
    "reasoning": "reasoning",
    "function_call_arguments": "function_call",
}
_CALLS = ("function_call", "custom_tool_call")
_ENDINGS = ("completed", "done", "incomplete", "failed", "cancelled")

_Keys = tuple[object, object]  # An item's id and its output index.


class _Item:
    """An output item. One of a kind that is passed through whole has no `part`."""

    def __init__(self, kind: str, part: Part | None) -> None:
        self.kind = kind
        self.part = part
        self.call_id: object = None
        self.done = False
        self.sent = StringIO()
        self.mid_part = False  # Deltas have come since the last `.done`.

    def write(self, text: str) -> None:
        if self.part is not None and not self.done:
            self.part.write(text)
            self.sent.write(text)

    def catch_up(self, whole: str) -> None:
        """Publish whatever part of the final text the deltas left out."""
        sent = self.sent.getvalue()
        if whole.startswith(sent):
            self.write(whole[len(sent) :])
        if isinstance(self.part, Call) and whole:
            self.part.lost = not whole.startswith(sent) and parse_json(whole) != parse_json(sent)


class ResponsesTranslator(Translator):
    def __init__(self, writer: RoundWriter) -> None:
        super().__init__(writer)
        self._items: dict[str, list[_Item]] = defaultdict(list)  # By kind.
        self._by_key: dict[object, _Item] = {}  # By id and by output index.
        self._last_text: tuple[_Item, _Keys] | None = None  # If the last payload was some text.
        self._refused = False
        self._stored = False
        # An item's id goes back only with the reasoning before it, and the reverse.
        self._reasoning_kept: bool | None = None

    @staticmethod
    def recognises(payload: Json) -> bool:
        return str(payload.get("type")).startswith("response.")

    def feed(self, payload: Json) -> None:
        self._last_text = None
        subject, _, step = string(payload.get("type")).removeprefix("response.").rpartition(".")
        if subject in _STREAMED:
            self._content(subject, step, payload)
        elif subject == "output_item":
            fields = mapping(payload.get("item"))
            keys = key(fields.get("id")), key(payload.get("output_index"))
            if step == "added":
                self._add(fields, keys)
            elif step == "done":
                item = self._find(required(fields, "type"), keys)
                if item is None or (item.done and item.call_id != fields.get("call_id")):
                    item = self._add(fields, keys)
                self._complete(item, fields)
        elif subject == "output_text.annotation":
            if (part := self._item_of("message", payload).part) and not part.closed:
                citation = mapping(payload.get("annotation"))
                part.begin().delta({"type": "citations_delta", "citation": citation})
        elif step == "error":
            self.provider_stop, self.error = "failed", payload.get("error") or payload
        elif not subject and (response := mapping(payload.get("response"))):
            self.identify(response)
            self._stored = response.get("store") is True
            if step in _ENDINGS:
                self._end(response, "completed" if step == "done" else step)

    def shortcut(self) -> Shortcut | None:
        if self._last_text is None:
            return None
        item, keys = self._last_text
        return ResponsesText(item, keys) if self._find("message", keys) is item else None

    def conclude(self) -> str:
        reason = stop_reason_for(self.provider_stop, unfamiliar="max_tokens")  # It is incomplete.
        return "refusal" if self._refused and reason == "end_turn" else reason

    def _content(self, subject: str, step: str, payload: Json) -> None:
        item = self._item_of(_STREAMED[subject], payload)
        self._refused |= subject == "refusal"
        if step == "delta":
            if item.done and item.kind not in _CALLS:
                item = self._add({"type": item.kind}, _keys(payload))
            item.write(required(payload, "delta"))
            if subject == "output_text":
                self._last_text = item, _keys(payload)
        elif isinstance(item.part, Call):
            item.catch_up(argument_text(payload.get("arguments")))
        elif not item.mid_part:
            item.write(readable(payload))
        item.mid_part = step == "delta"

    def _item_of(self, kind: str, payload: Json) -> _Item:
        keys = _keys(payload)
        return self._find(kind, keys) or self._add({"type": kind}, keys)

    def _find(self, kind: str, keys: _Keys) -> _Item | None:
        """Hosts change ids on every event, or repeat an index: go by whichever still fits."""
        for each in (keys, *keys):
            item = self._by_key.get(each)
            if item and item.kind == kind:
                return item
        last = self._items[kind][-1] if self._items[kind] else None
        return last if last and not last.done and (keys[1] is None or kind not in _CALLS) else None

    def _add(self, fields: Json, keys: _Keys = (None, None)) -> _Item:
        kind = required(fields, "type")
        part: Part | None = None
        if kind in _CALLS:
            part = self.writer.call(fields.get("call_id") or fields.get("id"))
        elif kind in ("message", "reasoning"):
            part = self.writer.part({"type": "text" if kind == "message" else "thinking"})
        item = _Item(kind, part)
        self._describe(item, fields)
        self._items[kind].append(item)
        self._by_key |= {each: item for each in (keys, *keys) if each not in (None, (None, None))}
        return item

    def _describe(self, item: _Item, fields: Json) -> None:
        item.call_id = fields.get("call_id") or item.call_id
        if item.part is None or item.kind == "reasoning":
            return
        extras = only(fields, "phase", "namespace", "caller", "async")
        if self._reasoning_kept and fields.get("id"):
            extras["id"] = fields["id"]
        item.part.keep(fields=extras, custom=item.kind == "custom_tool_call")
        if isinstance(item.part, Call):
            if not item.part.name and fields.get("call_id"):
                item.part.start["id"] = str(fields["call_id"])
            item.part.announce(fields.get("name"))

    def _complete(self, item: _Item, fields: Json) -> None:
        if item.done:
            return
        self._describe(item, fields)
        part = item.part
        if part is None:
            self.writer.pass_through(fields, orphan=self._reasoning_kept is False)
        elif isinstance(part, Call):
            custom = item.kind == "custom_tool_call"
            arguments = {"input": fields.get("input")} if custom else fields.get("arguments")
            item.catch_up(argument_text(arguments))
            part.lost |= fields.get("status") == "incomplete" and not part.whole
        elif item.kind == "message":
            content = fields.get("content")
            item.catch_up(readable(content))
            if isinstance(content, list):
                self._refused |= any(each.get("type") == "refusal" for each in mappings(content))
        else:
            self._complete_reasoning(item, part, fields)
        item.done = True
        if part is not None:
            part.close()

    def _complete_reasoning(self, item: _Item, part: Part, fields: Json) -> None:
        summary, content = readable(fields.get("summary")), readable(fields.get("content"))
        item.catch_up(summary if summary == content else summary + content)
        usable = fields.get("encrypted_content") or content or self._stored
        self._reasoning_kept = bool(usable and fields.get("id"))
        if self._reasoning_kept:
            given = only(fields, *without(fields, "status", "created_by"))
            part.keep(item={"summary": [], **given})
            part.begin()

    def _end(self, response: Json, step: str) -> None:
        if usage := mapping(response.get("usage")):
            details = usage.get("input_tokens_details")
            self.writer.usage = inclusive_usage(
                count(usage, "input_tokens", "prompt_tokens"),
                count(usage, "output_tokens", "completion_tokens"),
                count(usage, "total_tokens"),
                count(details, "cached_tokens"),
                count(details, "cache_write_tokens"),
            )
        status = response.get("status") if response.get("status") in _ENDINGS else step
        self.provider_stop = str(
            mapping(response.get("incomplete_details")).get("reason") or status
        )
        self.error = response.get("error") or None
        self.ended = True
        output = mappings(response.get("output"))
        for kind in dict.fromkeys(required(fields, "type") for fields in output):
            self._reconcile(self._items[kind][:], [each for each in output if each["type"] == kind])

    def _reconcile(self, seen: list[_Item], final: list[Json]) -> None:
        """The final output may be empty, or the only place where an item appears."""
        by_call_id = {str(each.call_id): each for each in reversed(seen)}  # The first one wins.
        for position, fields in enumerate(final):
            item = seen[position] if position < len(seen) else None
            if call_id := fields.get("call_id"):
                same = by_call_id.get(str(call_id))
                if same and same.call_id == call_id:  # Completing a call can change its id.
                    item = same
                elif len(seen) != len(final):
                    item = None
            self._complete(item or self._add(fields), fields)


def _keys(payload: Json) -> _Keys:
    return key(payload.get("item_id")), key(payload.get("output_index"))
