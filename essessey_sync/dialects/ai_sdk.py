"""A turn as the Vercel AI SDK's UI message stream, and a saved one as its UI message.

Its client throws at a chunk that it cannot place, which loses the rest of the answer. So:

- A part starts before its deltas, and a result is sent only for a call that was.
- No step ends while a part is open, since the client forgets the open parts of earlier steps.
- No value has a key that the client's JSON parser refuses.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import NOT_JSON, as_text, encode
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.block_state import BlockState
from essessey_sync.message.parsed import AppEvent, ContentBlock, ParsedStream

Json = dict[str, Any]

HEADERS = {"X-Vercel-AI-UI-Message-Stream": "v1"}

_DONE = Event("", b"[DONE]")
_PROSE = {"text": "text", "thinking": "reasoning"}
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool-calls",
    "max_tokens": "length",
    "refusal": "content-filter",
}
_BAD_INPUT = "The tool's input is incomplete or not valid."
_CUT_OFF = "The answer was cut off."


class UiChunks:
    """Call it with each event of one turn. It returns that event's chunks, as unnamed events."""

    def __init__(self) -> None:
        self._message = Accumulator(quiet=True)
        self._delta_heads: dict[int, bytes] = {}  # By index, for each part that is open.
        self._calls: dict[str, BlockState] = {}
        self._cited: set[str] = set()
        self._in_step = False

    def __call__(self, event: Event) -> list[Event]:
        change = self._message.feed(event)
        if change is None:
            return []
        kind, subject, content = change
        if kind == "delta" and (head := self._delta_heads.get(subject.index)):
            return [Event("", head + encode(content) + b"}")]
        chunks = [Event("", encode(chunk)) for chunk in self._chunks(kind, subject)]
        return [*chunks, _DONE] if kind == "end" else chunks

    def _chunks(self, kind: str, subject: Any) -> Iterator[Json]:
        message = self._message
        if kind == "start":
            named = {"messageId": message.message_id} if message.message_id else {}
            yield {"type": "start", **named, "messageMetadata": _metadata(message)}
            for block in message.blocks.values():  # A start may carry whole blocks.
                yield from self._start(block)
                yield from self._stop(block)
        elif kind == "block_start" or (kind == "delta" and subject.type in _PROSE):
            yield from self._start(subject)  # The source may have begun in mid-block.
        elif kind == "block_stop":
            yield from self._stop(subject)
        elif kind == "custom":
            yield _data_part(subject)
        elif kind == "end":
            yield from self._end()

    def _start(self, block: BlockState) -> Iterator[Json]:
        if not self._in_step or (block.starts_round and not self._delta_heads):
            if self._in_step:
                yield {"type": "finish-step"}
            yield {"type": "start-step"}
            self._in_step = True
        if prose := _PROSE.get(block.type):
            yield {"type": f"{prose}-start", "id": str(block.index)}
            delta, field = {"type": f"{prose}-delta", "id": str(block.index)}, "delta"
        elif _is_call(block.start):
            id = block.start["id"]
            self._calls[id] = block
            yield {"type": "tool-input-start", "toolName": block.start["name"], **_ids(block.start)}
            delta, field = {"type": "tool-input-delta", "toolCallId": id}, "inputTextDelta"
        else:
            return
        self._delta_heads[block.index] = encode({**delta, field: None}).removesuffix(b"null}")
        if block.content:
            yield {**delta, field: block.content}

    def _stop(self, state: BlockState) -> Iterator[Json]:
        block = state.to_dict()
        if self._delta_heads.pop(state.index, None) is None:
            if call := self._calls.get(_answers(block)):
                if call.index in self._delta_heads:  # Or its late input would erase the result.
                    yield from self._stop(call)
                outcome = _outcome(block)
                yield {"type": f"tool-{outcome.pop('state')}", **_ids(call.start), **outcome}
        elif prose := _PROSE.get(state.type):
            yield {"type": f"{prose}-end", "id": str(state.index)}
            yield from _sources(block, self._cited)
        else:
            chunk = {"toolName": block["name"], **_ids(block)}
            cut_off = self._message.ended and not state.closed
            if isinstance(block["input"], dict) and not (cut_off or state.damaged):
                yield {"type": "tool-input-available", **chunk, "input": _safe(block["input"])}
            else:
                failure = {"input": state.arguments, "errorText": _BAD_INPUT}
                yield {"type": "tool-input-error", **chunk, **failure}

    def _end(self) -> Iterator[Json]:
        message = self._message
        for index in list(self._delta_heads):
            yield from self._stop(message.blocks[index])
        if self._in_step:
            yield {"type": "finish-step"}
        metadata = {"messageMetadata": _metadata(message)}
        if message.status == "completed":
            reason = _FINISH_REASONS.get(message.stop_reason or "end_turn", "other")
            yield {"type": "finish", "finishReason": reason, **metadata}
            return
        yield {"type": "message-metadata", **metadata}
        if message.status == "cancelled":
            yield {"type": "abort"}
        else:
            text = message.error and (message.error.message or message.error.type)
            yield {"type": "error", "errorText": text or _CUT_OFF}


def to_ui_message(parsed: ParsedStream | Json) -> Json:
    """Return a turn, or its `to_dict()`, as the `UIMessage` that `useChat` made of it live.

    The application's events come last, since a saved turn does not say where they fell.
    """
    if isinstance(parsed, dict):
        parsed = ParsedStream.from_dict(parsed)
    if not isinstance(parsed, ParsedStream):
        raise TypeError(f"Expected a ParsedStream or its to_dict(), not {type(parsed).__name__}.")
    parts: list[Json] = []
    calls: dict[str, Json] = {}
    cited: set[str] = set()
    steps, unfinished = {0, *parsed.round_starts}, set(parsed.unfinished_blocks)
    raw_arguments = iter(parsed.raw_arguments)
    for position, block in enumerate(parsed.blocks):
        kind = block["type"]
        if position in steps:
            parts.append({"type": "step-start"})
        if kind in _PROSE:
            parts.append({"type": _PROSE[kind], "text": block[kind], "state": "done"})
            parts += _sources(block, cited)
        elif _is_call(block):
            arguments = next(raw_arguments) if kind == "tool_use" else ""
            part = calls[block["id"]] = {"type": f"tool-{block['name']}", **_ids(block)}
            if position not in unfinished and isinstance(block["input"], dict):
                part.update(state="input-available", input=_safe(block["input"]))
            else:
                part.update(state="output-error", input=arguments, errorText=_BAD_INPUT)
            parts.append(part)
        elif position not in unfinished and (call := calls.get(_answers(block))):
            call.pop("errorText", None)
            call.update(_outcome(block))
    return {
        "id": parsed.message_id,
        "role": "assistant",
        "metadata": _metadata(parsed),
        "parts": [*parts, *map(_data_part, parsed.events)],
    }


def _metadata(message: Accumulator | ParsedStream) -> Json:
    """The client takes any end of the body for success, so only `status` tells the truth."""
    metadata: Json = {"status": message.status, "model": message.model}
    if message.status != "streaming":
        ending = {"stopReason": message.stop_reason, "usage": message.usage, "error": message.error}
        metadata |= {key: msgspec.to_builtins(value) for key, value in ending.items() if value}
    return metadata


def _is_call(block: ContentBlock) -> bool:
    named = isinstance(block.get("id"), str) and isinstance(block.get("name"), str)
    return named and block["type"].endswith("tool_use")


def _ids(call: ContentBlock) -> Json:
    by_provider = {} if call["type"] == "tool_use" else {"providerExecuted": True}
    return {"toolCallId": call["id"], **by_provider}


def _answers(block: ContentBlock) -> str:
    """Return the id of the call that a block is the result of, if it is one."""
    return str(block.get("tool_use_id")) if block["type"].endswith("tool_result") else ""


def _outcome(result: ContentBlock) -> Json:
    content = result.get("content")
    server_error = isinstance(content, dict) and str(content.get("type")).endswith("_error")
    if result.get("is_error") or server_error:
        text = as_text(content)
        return {"state": "output-error", "errorText": text}
    if isinstance(content, str) and content.startswith(("{", "[")):  # Our wire has it as text.
        with suppress(*NOT_JSON):
            content = msgspec.json.decode(content)
    return {"state": "output-available", "output": _safe(content)}


def _data_part(event: AppEvent) -> Json:
    return {"type": f"data-{event.name}", "data": _safe(event.data)}


def _sources(block: ContentBlock, cited: set[str]) -> Iterator[Json]:
    """Yield the block's citations that are not yet in `cited`, and add them to it."""
    citations = block.get("citations")
    for citation in citations if isinstance(citations, list) else ():
        if not isinstance(citation, dict):
            continue
        url = citation.get("url")
        title = citation.get("title") or citation.get("document_title") or citation.get("filename")
        # A page will make a link of it, so other schemes are left out.
        if isinstance(url, str) and url.startswith(("https://", "http://")):
            source = {"type": "source-url", "sourceId": url, "url": url}
        elif title:
            source = {"type": "source-document", "sourceId": str(title), "mediaType": "text/plain"}
        else:
            continue
        if source["sourceId"] not in cited:
            cited.add(source["sourceId"])
            yield source | ({"title": str(title)} if title else {})


def _safe(value: Any) -> Any:
    """Return the value, or its JSON text if the client would take it for prototype pollution."""
    text = encode(value)
    refused = b'"__proto__":' in text or (b'"constructor":' in text and b'"prototype":' in text)
    return text.decode() if refused else value
