"""A turn as the `input` items of OpenAI's Responses API."""

import re

from essessey_sync.message.parsed import ContentBlock, Execution
from essessey_sync.providers.fields import Json, only, without
from essessey_sync.providers.history import Exchange, History
from essessey_sync.providers.round_writer import PROVIDER

_IDS = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def to_messages(history: History) -> list[Json]:
    items: list[Json] = []
    rounds = list(history.exchanges(_IDS))
    abandoned = _abandoned_calls(history, rounds)
    for blocks, results, _ in rounds:
        said, outputs = [], []
        for block in blocks:
            item = _item(block, history.kept(block), results)
            if item is None or str(block.get("call_id")) in abandoned:
                continue
            caller = item.get("caller")
            if isinstance(caller, dict) and str(caller.get("caller_id")) in abandoned:
                del item["caller"]
            said.append(item)
            if block["type"] == "tool_use":
                output = {"type": f"{item['type']}_output", "output": results[block["id"]].result}
                outputs.append(output | only(item, "call_id", "caller"))
        while said and said[-1].get("type") == "reasoning":
            said.pop()  # Reasoning is rejected without the item that followed it.
        items += said + outputs
    return items


def _abandoned_calls(history: History, rounds: list[Exchange]) -> set[str]:
    """Return the ids of the built-in tools' calls whose output can no longer come."""
    if not history.ended:
        return set()
    own = [b for each in rounds for b in each.blocks if b.get("call_id") and history.kept(b)]
    answered = {str(block["call_id"]) for block in own if block["type"].endswith("_output")}
    return {str(block["call_id"]) for block in own} - answered


def _item(block: ContentBlock, own: Json, results: dict[str, Execution]) -> Json | None:
    fields: Json = own.get("fields", {})
    match block["type"]:
        case "thinking":
            return own.get("item")
        case "text" if not block["text"]:
            return None
        case "text" if "id" in fields:
            content = [{"type": "output_text", "text": block["text"], "annotations": []}]
            message = {"type": "message", "role": "assistant", "status": "completed"}
            return {**message, "content": content, **fields}
        case "text":
            return {"type": "message", "role": "assistant", "content": block["text"], **fields}
        case "tool_use":
            call = results[block["id"]].call
            fields = {"call_id": call.id, "name": call.name, **fields}
            if own.get("custom"):
                return {"type": "custom_tool_call", "input": call.input.get("input", ""), **fields}
            return {"type": "function_call", "arguments": call.arguments, **fields}
        case _ if not own or own.get("orphan"):
            return None
        case "image_generation_call":  # Its settings are output only.
            return {"result": None, **only(block, "type", "id", "status", "result")}
    return without(block, PROVIDER, "created_by")
