"""The Vercel AI SDK's UI message: a saved turn as one, and the parts that a live turn shares."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from essessey_sync.core.jsontext import NOT_JSON, as_text, decode, encode
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.hidden import Hide
from essessey_sync.message.parsed import AppEvent, ContentBlock, ParsedStream

Json = dict[str, Any]

PROSE = {"text": "text", "thinking": "reasoning"}
BAD_INPUT = "The tool's input is incomplete or not valid."


def to_ui_message(parsed: ParsedStream | Json, *, hide: Hide = ()) -> Json:
    """Return a turn, or its `to_dict()`, as the `UIMessage` that `useChat` made of it live.

    The application's events come last, since a saved turn does not say where they fell.
    """
    parsed = shown_message(parsed, hide)
    parts: list[Json] = []
    calls: dict[str, Json] = {}
    cited: set[str] = set()
    steps, unfinished = {0, *parsed.round_starts}, set(parsed.unfinished_blocks)
    raw_arguments = iter(parsed.raw_arguments)
    for position, block in enumerate(parsed.blocks):
        kind = block["type"]
        if position in steps:
            parts.append({"type": "step-start"})
        if kind in PROSE:
            parts.append({"type": PROSE[kind], "text": block[kind], "state": "done"})
            parts += sources(block, cited)
        elif is_call(block):
            arguments = next(raw_arguments) if kind == "tool_use" else ""
            part = calls[block["id"]] = {"type": f"tool-{block['name']}", **call_ids(block)}
            if position not in unfinished and isinstance(block["input"], dict):
                part.update(state="input-available", input=safe(block["input"]))
            else:
                part.update(state="output-error", input=arguments, errorText=BAD_INPUT)
            parts.append(part)
        elif position not in unfinished and (call := calls.get(answered_call(block))):
            call.pop("errorText", None)
            call.update(outcome(block))
            if block.get("denied"):
                call["approval"] = {"id": call["toolCallId"], "approved": False}
    for pending in parsed.pending:
        if pending.kind == "approval":
            id = pending.call.id
            calls[id].update(state="approval-requested", approval={"id": id})
    return {
        "id": parsed.message_id,
        "role": "assistant",
        "metadata": metadata(parsed),
        "parts": [*parts, *map(data_part, parsed.events)],
    }


def shown_message(parsed: ParsedStream | Json, hide: Hide) -> ParsedStream:
    if isinstance(parsed, dict):
        parsed = ParsedStream.from_dict(parsed)
    if not isinstance(parsed, ParsedStream):
        raise TypeError(f"Expected a ParsedStream or its to_dict(), not {type(parsed).__name__}.")
    return parsed.redacted(hide)


def metadata(message: Accumulator | ParsedStream) -> Json:
    """The client takes any end of the body for success, so only `status` tells the truth."""
    fields: Json = {"status": message.status, "model": message.model}
    if message.status != "streaming":
        ending = {"stopReason": message.stop_reason, "usage": message.usage, "error": message.error}
        fields |= {key: msgspec.to_builtins(value) for key, value in ending.items() if value}
    return fields


def failure_text(message: Accumulator | ParsedStream) -> str:
    text = message.error and (message.error.message or message.error.type)
    return text or "The answer was cut off."


def is_call(block: ContentBlock) -> bool:
    named = isinstance(block.get("id"), str) and isinstance(block.get("name"), str)
    return named and block["type"].endswith("tool_use")


def call_ids(call: ContentBlock) -> Json:
    """`providerExecuted` keeps a call from `onToolCall`, which must not get a hidden input."""
    is_for_the_page = call["type"] == "tool_use" and not call.get("hidden")
    return {"toolCallId": call["id"], **({} if is_for_the_page else {"providerExecuted": True})}


def answered_call(block: ContentBlock) -> str:
    """Return the id of the call that a block is the result of, if it is one."""
    return str(block.get("tool_use_id")) if block["type"].endswith("tool_result") else ""


def is_failure(result: ContentBlock) -> bool:
    content = result.get("content")
    server_error = isinstance(content, dict) and str(content.get("type")).endswith("_error")
    return bool(result.get("is_error") or server_error)


def outcome(result: ContentBlock) -> Json:
    if result.get("denied"):
        return {"state": "output-denied"}
    content = result.get("content")
    if is_failure(result):
        text = as_text(content)
        return {"state": "output-error", "errorText": text}
    if isinstance(content, str) and content.startswith(("{", "[")):  # Our wire has it as text.
        with suppress(*NOT_JSON):
            content = decode(content)
    return {"state": "output-available", "output": safe(content)}


def data_part(event: AppEvent) -> Json:
    keyed = {} if event.key is None else {"id": event.key}
    return {"type": f"data-{event.name}", **keyed, "data": safe(event.data)}


def sources(block: ContentBlock, cited: set[str]) -> Iterator[Json]:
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


def safe(value: Any) -> Any:
    """Return the value, or its JSON text if the client would take it for prototype pollution."""
    text = encode(value)
    refused = b'"__proto__":' in text or (b'"constructor":' in text and b'"prototype":' in text)
    return text.decode() if refused else value
