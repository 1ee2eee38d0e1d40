"""A turn as the rounds that every format's request is made from."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from essessey_sync.core.jsontext import encode
from essessey_sync.message.opening import MAY_HAVE_RUN, NOT_RUN
from essessey_sync.message.parsed import ContentBlock, Execution, ParsedStream, ToolCall
from essessey_sync.providers.fields import Json
from essessey_sync.providers.round_writer import PROVIDER

_INCOMPLETE = "The tool call was interrupted before it was complete, and the tool was not run."
_BY_STATE: dict[str | None, str] = {
    "approval": "The tool was not run: it needs the user's approval, which has not been given.",
    "ready": NOT_RUN,
    "result": "The tool runs on the user's device, which has not given its result.",
}
NO_ANSWER = "[The turn ended here, without an answer.]"

_KEPT_TYPES: dict[str, type] = dict.fromkeys(("message", "fields", "item"), dict)
_KEPT_TYPES |= dict.fromkeys(("field", "model", "signature", "id", "tag"), str)
_DECLINED_TYPES = ("thinking", "redacted_thinking", "connector_text", "tool_use")
_PLAIN_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_not_plain = re.compile(r"[^a-zA-Z0-9_-]")


class Exchange(NamedTuple):
    """What the model said in one round, and a result for each of its calls, in order.

    `results` is keyed by the ids in `blocks`. Its calls are spelled as the format wants them.
    """

    blocks: list[ContentBlock]
    results: dict[str, Execution]
    refused: bool


class History:
    """`model` is the one that will be asked, or `""` for whichever wrote the turn."""

    def __init__(self, parsed: ParsedStream, format: str, model: str) -> None:
        self.ended = parsed.status != "streaming"  # So a question comes next.
        self.model = model
        self._parsed = parsed
        self._format = format
        self._unfinished = {id(parsed.blocks[at]) for at in parsed.unfinished_blocks}

    @property
    def resumable(self) -> bool:
        """Whether the next request goes on with the server calls that are open."""
        return not self.ended and self._parsed.stop_reason in ("pause_turn", "tool_use")

    def exchanges(
        self, ids: re.Pattern[str], names: re.Pattern[str] = _PLAIN_NAME
    ) -> Iterator[Exchange]:
        """Every call comes out well formed and answered, with an id and a name that fit."""
        parsed = self._parsed
        answered = {execution.call.id: execution for execution in parsed.executions}
        calls = {call.id: call for call in parsed.tool_calls}
        declined = set(_before_a_fallback(parsed.blocks))
        rounds = parsed.rounds
        for number, blocks in enumerate(rounds, 1):
            said = [b for b in blocks if b["type"] != "tool_result" and id(b) not in declined]
            # A refusal may have no blocks, and then the last round is an earlier, answered one.
            last = number == len(rounds) and blocks[-1]["type"] != "tool_result"
            refused = last and parsed.stop_reason == "refusal"
            if refused:  # It can cut any block short, and its calls never run.
                said = [{"type": "text", "text": b["text"]} for b in said if b["type"] == "text"]
            results = {}
            for block in said:
                if block["type"] == "tool_use":
                    done = answered.get(block["id"]) or self._no_result(calls[block["id"]], block)
                    call = self._well_formed(done.call, ids, names)
                    results[block["id"]] = Execution(call, done.result, done.is_error)
            yield Exchange(said, results, refused)

    def kept(self, block: ContentBlock) -> Json:
        """Return what the block keeps for this format: nothing, if another one made it."""
        data = block.get(PROVIDER)
        if not isinstance(data, dict) or data.get("format") != self._format:
            return {}
        return {k: v for k, v in data.items() if isinstance(v, _KEPT_TYPES.get(k, object))}

    def is_finished(self, block: ContentBlock) -> bool:
        return id(block) not in self._unfinished

    def _no_result(self, call: ToolCall, block: ContentBlock) -> Execution:
        whole = isinstance(call.input, dict) and self.is_finished(block)
        text = _BY_STATE.get(self._parsed.call_states.get(call.id), MAY_HAVE_RUN)
        return Execution(call, text if whole else _INCOMPLETE, is_error=True)

    def _well_formed(
        self, call: ToolCall, ids: re.Pattern[str], names: re.Pattern[str]
    ) -> ToolCall:
        id, name = call.id, call.name or "unknown"
        if not ids.fullmatch(id):  # Nine letters and digits fit every host, even Mistral.
            id = hashlib.sha256(encode([self._parsed.message_id, id])).hexdigest()[:9]
        if not names.fullmatch(name):
            name = _not_plain.sub("_", name)[:63]
            name = name if names.fullmatch(name) else f"_{name}"
        if isinstance(call.input, dict):
            return ToolCall(id, name, call.arguments, call.input)
        wrapped = {"invalid_json": call.arguments}
        return ToolCall(id, name, encode(wrapped).decode(), wrapped)


def append_merged(messages: list[Json], role: str, field: str, items: list[Any]) -> None:
    """Add a message, unless it is empty. Roles alternate, so it may join the last one."""
    if items and messages and messages[-1]["role"] == role:
        messages[-1][field] += items
    elif items:
        messages.append({"role": role, field: items})


def lacks_answer(history: History, messages: list[Json], role: str) -> bool:
    """Whether the next question would follow something other than a message of the model's."""
    return history.ended and not (messages and messages[-1]["role"] == role)


def _before_a_fallback(blocks: list[ContentBlock]) -> Iterator[int]:
    """Yield the `id()` of what a model that declined had begun, before another took over."""
    declined = False
    for block in reversed(blocks):
        if block["type"] in ("fallback", "tool_result"):
            declined = block["type"] == "fallback"
        elif declined and block["type"] in _DECLINED_TYPES:
            yield id(block)
